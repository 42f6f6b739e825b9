"""Each primitive as calls of the rules that cut as it does and cost as much."""

from __future__ import annotations

import string
from collections.abc import Sequence

from spmd._core import DistTensorSpec, Value
from spmd.jax import _indexing, _windows
from spmd.jax._emitter import Emitter, Translation

_SAME_NAME = (
    "abs acos acosh add asin asinh atan atanh ceil conj cos cosh digamma erf exp expm1 floor "
    "lgamma log log1p pow round rsqrt sign sin sinh sqrt square tan tanh"
)
_UNARY = (
    "bessel_i0e bessel_i1e cbrt clz erf_inv erfc exp2 imag is_finite not population_count "
    "random_clone random_seed real reduce_precision"
)
_BINARY = (
    "and atan2 complex eq_to igamma igamma_grad_a igammac le_to lt_to mulhi nextafter or polygamma "
    "random_fold_in random_gamma shift_left shift_right_arithmetic shift_right_logical xor zeta"
)
_POINTWISE = {
    **{name: name for name in _SAME_NAME.split()},
    **dict.fromkeys(_UNARY.split(), "elementwise_unary"),
    **dict.fromkeys(_BINARY.split(), "elementwise_binary"),
    **{name: f"aten.{name}" for name in ("eq", "ge", "gt", "le", "lt", "ne", "neg")},
    "add_any": "add",
    "logistic": "sigmoid",
    "max": "maximum",
    "min": "minimum",
    "mul": "multiply",
    "rem": "remainder",
    "stop_gradient": "aten.detach",
    "sub": "subtract",
}
_REDUCTIONS = {
    "reduce_and": "all",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_or": "any",
    "reduce_prod": "prod",
    "reduce_sum": "sum",
}
_RUNNING = {
    "cumlogsumexp": "aten.logcumsumexp",
    "cummax": "aten.cummax",
    "cummin": "aten.cummin",
    "cumprod": "aten.cumprod",
    "cumsum": "aten.cumsum",
}
_IDENTITIES = (
    "copy device_put layout_constraint name optimization_barrier sharding_constraint stage"
)


def _pointwise(emit: Emitter, *operands: Value) -> Value:
    return emit.result(_POINTWISE[emit.primitive], *operands)


def _divide(emit: Emitter, x: Value, y: Value) -> Value:
    is_integer = str(x.spec.dtype).startswith(("i", "u"))
    return emit.result("trunc_divide" if is_integer else "divide", x, y)


def _convert(emit: Emitter, x: Value) -> Value:
    dtype = emit.results[0].dtype
    return x if x.spec.dtype == dtype else emit.result("cast", x, dtype)


def _bitcast(emit: Emitter, x: Value) -> Value:
    """Between widths, one element stands for a last dim. A key's data is such a dim too."""
    rank = x.spec.ndim
    if len(emit.shape) < rank:
        x = emit.step("aten.select", x, rank - 1, 0)
    if len(emit.shape) > rank:
        x = emit.step("stack", [x] * emit.shape[-1], rank)
    return emit.result("elementwise_unary", x)


def _select(emit: Emitter, which: Value, *cases: Value) -> Value:
    if which.spec.dtype != "bool":
        which = emit.step("cast", which, "bool")
    chosen = cases[0]
    for case in cases[1:]:
        chosen = emit.result("where", which, case, chosen)
    return chosen


def _dot(emit: Emitter, x: Value, y: Value) -> Value | None:
    (x_summed, y_summed), (x_batch, y_batch) = emit.params["dimension_numbers"]
    if x.spec.ndim + y.spec.ndim > len(string.ascii_letters):
        return None
    left = string.ascii_letters[: x.spec.ndim]
    right = list(string.ascii_letters[x.spec.ndim :][: y.spec.ndim])
    for x_dim, y_dim in zip((*x_summed, *x_batch), (*y_summed, *y_batch), strict=True):
        right[y_dim] = left[x_dim]
    out = [left[dim] for dim in x_batch]
    out += [letter for letter in (*left, *right) if (letter in left) != (letter in right)]
    return emit.result("einsum", [x, y], f"{left},{''.join(right)}->{''.join(out)}")


def _ragged_dot(emit: Emitter, x: Value, weights: Value, group_sizes: Value) -> Value | None:
    numbers = emit.params["ragged_dot_dimension_numbers"]
    summed = [list(dims) for dims in numbers.dot_dimension_numbers[0]]
    ranks = x.spec.ndim, weights.spec.ndim, group_sizes.spec.ndim
    if (ranks, summed, list(numbers.rhs_group_dimensions)) != ((2, 3, 1), [[1], [1]], [0]):
        return None
    return emit.result("aten._grouped_mm", x, weights, group_sizes)


def _reduce(emit: Emitter, x: Value) -> Value:
    axes = [int(axis) for axis in emit.params["axes"]]
    return emit.result(_REDUCTIONS[emit.primitive], x, axes) if axes else x


def _extreme_index(emit: Emitter, x: Value) -> Value:
    return emit.result(f"aten.{emit.primitive}", x, int(emit.params["axes"][0]))


def _sort(emit: Emitter, *operands: Value) -> list[Value]:
    dim = emit.params["dimension"]
    first, order = emit.node("aten.sort", operands[0], dim)
    return [first, *(emit.step("aten.take_along_dim", x, order, dim) for x in operands[1:])]


def _top_k(emit: Emitter, x: Value) -> list[Value]:
    return emit.node("aten.topk", x, emit.params["k"], emit.params["axis"], results=emit.results)


def _reshape(emit: Emitter, x: Value) -> Value:
    if emit.primitive == "reshape" and emit.params["dimensions"] is not None:
        x = emit.transpose(x, emit.params["dimensions"])
    return emit.reshape(x, emit.shape)


def _slice(emit: Emitter, x: Value, *starts: Value) -> Value:
    return emit.crop(x, emit.shape)


def _pad(emit: Emitter, x: Value, filler: Value) -> Value:
    ends = zip(emit.params["padding_config"], x.spec.shape, emit.shape, strict=True)
    padded = emit.pad(x, [(low, after - before - low) for (low, _, _), before, after in ends])
    return emit.result("add", padded, filler) if filler.requires_grad else padded


def _split(emit: Emitter, x: Value) -> list[Value]:
    sizes = [int(size) for size in emit.params["sizes"]]
    return emit.node("aten.split_with_sizes", x, sizes, emit.params["axis"])


def _iota(emit: Emitter) -> Value:
    dim = emit.params["dimension"]
    counted = emit.result("aten.arange", emit.shape[dim], shaped=[emit.shape[dim]])
    return emit.broadcast(counted, emit.shape, [dim])


def _draw(emit: Emitter, keys: Value) -> Value:
    """Each element follows from its key and its position, so a rank draws only its own."""
    spread = emit.broadcast(keys, emit.shape, range(keys.spec.ndim))
    return emit.result("elementwise_unary", spread)


def _fourier(emit: Emitter, x: Value) -> Value:
    dims = list(range(x.spec.ndim))[-len(emit.params["fft_lengths"]) :]
    mixed = emit.step("aten._fft_c2c", emit.step("cast", x, "c64"), dims, 0, True)
    return _convert(emit, emit.pad_to(mixed, emit.shape))


def _identity(emit: Emitter, *operands: Value) -> Sequence[Value]:
    return operands


TRANSLATIONS: dict[str, Translation] = {
    **dict.fromkeys(_POINTWISE, _pointwise),
    **dict.fromkeys(_REDUCTIONS, _reduce),
    **dict.fromkeys(_RUNNING, lambda e, x: e.step(_RUNNING[e.primitive], x, e.params["axis"])),
    **dict.fromkeys(_IDENTITIES.split(), _identity),
    **dict.fromkeys(("argmax", "argmin"), _extreme_index),
    **dict.fromkeys(("bitcast_convert_type", "random_unwrap", "random_wrap"), _bitcast),
    **dict.fromkeys(("dynamic_slice", "slice"), _slice),
    **dict.fromkeys(("random_bits", "random_split"), _draw),
    **dict.fromkeys(("reshape", "squeeze"), _reshape),
    **_indexing.TRANSLATIONS,
    **_windows.TRANSLATIONS,
    "broadcast_in_dim": lambda e, x: e.broadcast(x, e.shape, e.params["broadcast_dimensions"]),
    "clamp": lambda e, low, x, high: e.result("aten.clamp", x, low, high),
    "concatenate": lambda e, *xs: e.result("concat", list(xs), e.params["dimension"]),
    "convert_element_type": _convert,
    "div": _divide,
    "dot_general": _dot,
    "empty": lambda e: e.result("aten.empty", e.shape),
    "fft": _fourier,
    "integer_pow": lambda e, x: e.result("pow", x, e.params["y"]),
    "iota": _iota,
    "pad": _pad,
    "ragged_dot_general": _ragged_dot,
    "rev": lambda e, x: e.result("aten.flip", x, [int(dim) for dim in e.params["dimensions"]]),
    "select_n": _select,
    "sort": _sort,
    "split": _split,
    "stack": lambda e, *xs: e.result("stack", list(xs), e.params["axis"]),
    "tile": lambda e, x: e.result("tile", x, [int(count) for count in e.params["reps"]]),
    "top_k": _top_k,
    "transpose": lambda e, x: e.transpose(x, e.params["permutation"]),
    "unstack": lambda e, x: e.node("unbind", x, e.params["axis"]),
}


def translate(emit: Emitter, operands: Sequence[Value]) -> list[Value]:
    """The equation's results. With no translation that suits it, it is a fallback."""
    if not emit.results:
        return []
    translation = TRANSLATIONS.get(emit.primitive)
    made = translation(emit, *operands) if translation else None
    if made is None:
        return emit.fallback(operands, emit.results)
    values = [made] if isinstance(made, Value) else list(made)
    specs: list[DistTensorSpec] = [value.spec for value in values]
    if list(map(str, specs)) != list(map(str, emit.results)):
        raise AssertionError(f"{emit.where} gives {emit.results}, but its nodes give {specs}.")
    return values
