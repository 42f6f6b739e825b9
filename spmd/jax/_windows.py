"""Convolution and pooling. Their rules take the spatial dims last."""

from __future__ import annotations

import math
from collections.abc import Sequence

from spmd._core import Value
from spmd.jax._emitter import Emitter, Translation


def _margins(
    sizes: Sequence[int], padding: Sequence[tuple[int, int]], dilation: Sequence[int]
) -> list[tuple[int, int]]:
    """What padding, and the holes that dilating the input leaves, add to each dim."""
    dims = zip(sizes, padding, dilation, strict=True)
    return [(low, high + max(size - 1, 0) * (step - 1)) for size, (low, high), step in dims]


def _convolution(emit: Emitter, x: Value, weight: Value) -> Value | None:
    params = emit.params
    if params["batch_group_count"] != 1 or x.spec.ndim < 3:
        return None
    x_order, weight_order, out_order = params["dimension_numbers"]
    x, weight = emit.transpose(x, x_order), emit.transpose(weight, weight_order)
    margins = _margins(x.spec.shape[2:], params["padding"], params["lhs_dilation"])
    padding = [int(amount) for pair in margins for amount in pair]
    if min(padding) < 0:
        x, padding = emit.pad(x, [(0, 0), (0, 0), *margins]), [0]
    out = emit.result(
        "aten.convolution",
        x,
        weight,
        stride=list(params["window_strides"]),
        padding=padding,
        dilation=list(params["rhs_dilation"]),
        transposed=False,
        output_padding=[0],
        groups=params["feature_group_count"],
        shaped=[emit.shape[dim] for dim in out_order],
    )
    return emit.untranspose(out, out_order)


def _pool(emit: Emitter, x: Value) -> Value | None:
    params, shape = emit.params, x.spec.shape
    strides = params["window_strides"]
    windows = zip(params["window_dimensions"], params["window_dilation"], strict=True)
    reach = [(size - 1) * step + 1 for size, step in windows]
    margins = _margins(shape, params["padding"], params["base_dilation"])
    others = [d for d in range(len(shape)) if (reach[d], strides[d], *margins[d]) == (1, 1, 0, 0)]
    pooled = [dim for dim in range(len(shape)) if dim not in others]
    if not pooled:
        return x
    if len(pooled) > 3:
        return None
    order = others + pooled
    x = emit.transpose(emit.pad(x, margins), order)
    if len(others) not in (1, 2):
        leading = math.prod(shape[dim] for dim in others)
        x = emit.reshape(x, [leading, *x.spec.shape[len(others) :]])
    kind = "avg" if emit.primitive == "reduce_window_sum" else "max"
    op = f"aten.{kind}_pool{len(pooled)}d"
    out = emit.step(op, x, [reach[dim] for dim in pooled], [strides[dim] for dim in pooled])
    return emit.untranspose(emit.reshape(out, [emit.shape[dim] for dim in order]), order)


def _unpool(emit: Emitter, gradient: Value, x: Value) -> Value:
    """Max pooling's gradient. A shift stands for the windows, since it keeps their dims whole."""
    params = emit.params
    windows = zip(
        params["window_dimensions"], params["window_strides"], params["padding"], strict=True
    )
    shifts = [int((size, stride, *margins) != (1, 1, 0, 0)) for size, stride, margins in windows]
    dims = zip(shifts, gradient.spec.shape, x.spec.shape, strict=True)
    spread = emit.pad(gradient, [(shift, size - own - shift) for shift, own, size in dims])
    return emit.result("elementwise_binary", x, spread)


TRANSLATIONS: dict[str, Translation] = {
    "conv_general_dilated": _convolution,
    "select_and_scatter_add": _unpool,
    **{f"reduce_window_{kind}": _pool for kind in ("max", "min", "sum")},
}
