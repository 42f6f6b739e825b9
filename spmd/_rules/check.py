"""Proves a rule by running each of its strategies on shards."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from spmd import _core
from spmd._core import DistTensorSpec, Inference, ProcessMesh, ShardingError
from spmd._modes.tensor import map_arguments
from spmd._runtime import shards
from spmd._runtime.arrays import NUMPY, Arrays, is_exact
from spmd._runtime.call import Call, Local
from spmd._runtime.execute import as_list, run_op

# Two ranks, three for uneven and empty shards, and two axes for the ways that cuts combine.
_MESHES = ({"x": 2}, {"x": 3}, {"x": 2, "y": 2})
_TOLERANCES = {"float64": 1e-7, "complex128": 1e-7, "float32": 2e-4, "complex64": 2e-4}
_LOW_PRECISION_TOLERANCE = 5e-2
_MOST_CUTS_TRIED = 256
_SHUFFLES = 3


@dataclass
class RuleReport:
    """What `check_rule` found, if no strategy was wrong."""

    op: str
    strategies: int = 0
    # Cuts that gave the right result on the example, and that the rule does not offer.
    missed: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        summary = f"{self.op}: all {self.strategies} strategies are right."
        return "\n".join([summary, *(f"  It misses the valid cut {cut}" for cut in self.missed)])


def _scale(array: np.ndarray) -> float:
    """Rounding errors are relative to an output's largest value, not to each element."""
    if array.dtype == object:  # None, for a placeholder.
        return 0
    return max(float(np.abs(array[np.isfinite(array)].astype(complex)).max(initial=0)), 0.1)


def _mismatch(actual: np.ndarray, expected: np.ndarray, dtype: str, scale: float) -> str | None:
    if actual.shape != expected.shape:
        return f"has shape {list(actual.shape)}, not {list(expected.shape)}"
    tolerance = 0 if is_exact(dtype) else _TOLERANCES.get(dtype, _LOW_PRECISION_TOLERANCE)
    agrees = actual == expected
    if tolerance and not agrees.all():
        agrees = np.isclose(actual, expected, tolerance, tolerance * scale, equal_nan=True)
    if agrees.all():
        return None
    at = tuple(np.argwhere(np.atleast_1d(~agrees))[0][: actual.ndim].tolist())
    return f"has {actual[at]} at {list(at)}, not {expected[at]}"


def _describe(inputs: Sequence[object], outputs: Sequence[object]) -> str:
    return f"{', '.join(map(str, inputs))} -> {', '.join(map(str, outputs))}"


class Checker:
    def __init__(self, op: str, call: Call) -> None:
        self.op, self.call, self.rng = op, call, np.random.default_rng(0)
        arguments: list[Any] = []
        map_arguments(arguments.append, call)
        self.xp = _library_of(arguments)
        results = as_list(map_arguments(self._copy, call).run())
        self.xp = _library_of([*arguments, *results])
        self.expected = [self._whole(result) for result in results]
        self.scales = [_scale(whole) for whole in self.expected]

    def shuffled(self) -> Checker:
        """A checker on the same example with its floats in another order."""

        def shuffle(value: Any) -> Any:
            if not self.xp.is_array(value) or is_exact(self.xp.spec_of(value)._long_dtype):
                return value
            flat = value.reshape(-1)
            return flat[self.rng.permutation(len(flat))].reshape(value.shape)

        return Checker(self.op, map_arguments(shuffle, self.call))

    def _copy(self, value: Any) -> Any:
        """Keeps a kernel that writes to its arguments from changing the example."""
        return self.xp.copy(value) if self.xp.is_array(value) else value

    def _whole(self, result: Any) -> np.ndarray:
        return self.xp.to_numpy(result) if self.xp.is_array(result) else np.asarray(result)

    def _typed(self, call: Call, mesh: ProcessMesh) -> Call:
        def to_spec(value: Any) -> Any:
            return self.xp.spec_of(value)._placed(mesh, None) if self.xp.is_array(value) else value

        return map_arguments(to_spec, call)

    def inferences(self, mesh: ProcessMesh) -> list[Inference]:
        call = self._typed(self.call, mesh)
        return _core.all_inferences(self.op, *call.args, mesh=mesh, **call.kwargs)

    def _compare(
        self, index: int, actual: np.ndarray, expected: np.ndarray, dtype: str
    ) -> str | None:
        return _mismatch(actual, expected, dtype, self.scales[index])

    def fault(self, op: Inference) -> str | None:
        """What is wrong with a strategy, if anything."""
        xp = self.xp
        inputs = [
            {r: xp.copy(a) for r, a in shards.split_randomly(xp, whole, spec, self.rng).items()}
            for whole, spec in zip(self.call.tensors(op), op.inputs, strict=True)
        ]
        if len(op.outputs) != len(self.expected):
            return f"it has {len(op.outputs)} outputs, but the kernel returns {len(self.expected)}"
        try:
            results = run_op(xp, op, self.call, inputs)
        except Exception as error:
            return f"it fails on shards with {type(error).__name__}: {error}"
        for index, (spec, result) in enumerate(zip(op.outputs, results, strict=True)):
            if op._placeholders[index]:
                continue
            expected = self.expected[index]
            if -1 in spec.shape:
                spec.shape = expected.shape
            if tuple(spec.shape) != expected.shape:
                return f"output {index} has shape {spec.shape}, not {list(expected.shape)}"
            if op._is_random:  # The values are free, but replicas must agree.
                expected = xp.to_numpy(shards.join(xp, result, spec))
            for rank, local in shards.reshard(xp, result, spec, spec._reduced).items():
                own = shards.Block(spec, rank).take_from(expected)
                if problem := self._compare(index, xp.to_numpy(local), own, spec._long_dtype):
                    return f"on rank {rank}, output {index} {problem}"
        return None

    def missed_cuts(self) -> Iterator[str]:
        """Tries cutting one dim of each input over two ranks, with the attrs as they are."""
        mesh = _core.make_mesh(x=2)
        offered = self.inferences(mesh)
        plain = offered[0]
        if plain._is_random or plain._is_in_place:
            return
        known = {tuple(str(spec._reduced) for spec in op.inputs) for op in offered}
        choices = [[spec, *_cuts(spec, mesh)] for spec in plain.inputs]
        for specs in itertools.islice(itertools.product(*choices), _MOST_CUTS_TRIED):
            if tuple(map(str, specs)) in known:
                continue
            outputs = self._layouts_that_work(plain, specs)
            if outputs is not None:
                yield _describe(specs, outputs)

    def _layouts_that_work(
        self, plain: Inference, specs: Sequence[DistTensorSpec]
    ) -> list[DistTensorSpec] | None:
        xp, mesh = self.xp, plain._mesh
        cut = list(map(functools.partial(shards.split, xp), self.call.tensors(plain), specs))
        calls = [Local(xp, plain, self.call, r, [s[r] for s in cut]).placed() for r in (0, 1)]
        try:
            for call in calls:  # Some kernels trust their shapes, and would overrun memory.
                typed = self._typed(call, mesh)
                _core.infer(self.op, *typed.args, **typed.kwargs)
            results = [as_list(map_arguments(self._copy, call).run()) for call in calls]
            pieces = [[self._whole(piece) for piece in pair] for pair in zip(*results, strict=True)]
        except Exception:
            return None
        found = []
        for index, (spec, pair) in enumerate(zip(plain.outputs, pieces, strict=False)):
            if plain._placeholders[index]:
                continue
            expected = self.expected[index]
            if expected.size == 0 or -1 in spec.shape:
                return None
            for layout, whole in _ways_to_join(*pair):
                if not self._compare(index, whole, expected, spec._long_dtype):
                    found.append(spec._placed(mesh, layout))
                    break
            else:
                return None
        return found


def _cut_at(dim: int, rank: int) -> list[str | None]:
    return ["x" if d == dim else None for d in range(rank)]


def _cuts(spec: DistTensorSpec, mesh: ProcessMesh) -> list[DistTensorSpec]:
    dims = [dim for dim, size in enumerate(spec.shape) if size > 1]
    return [spec._placed(mesh, _cut_at(dim, spec.ndim)) for dim in dims]


def _ways_to_join(a: np.ndarray, b: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
    for dim in range(a.ndim if a.ndim == b.ndim else 0):
        is_chunked = a.shape[dim] - b.shape[dim] in (0, 1)
        if is_chunked and np.array_equal(np.delete(a.shape, dim), np.delete(b.shape, dim)):
            yield _cut_at(dim, a.ndim), np.concatenate([a, b], dim)
    if np.array_equal(a, b):
        yield None, a
    if a.shape == b.shape:
        for op in ("sum", "max", "min", "prod"):
            yield f"[{', '.join('_' * a.ndim)}]{{{op}:x}}", np.asarray(NUMPY.combine(op, a, b))


def _library_of(values: Sequence[Any]) -> Arrays:
    torch = sys.modules.get("torch")
    if torch and any(isinstance(value, torch.Tensor) for value in values):
        from spmd.torch._arrays import TorchArrays  # PyTorch is loaded already.

        return TorchArrays()
    return NUMPY


def check_rule(
    op: str,
    kernel: Callable[..., Any],
    /,
    *example: Any,
    mesh: ProcessMesh | Sequence[ProcessMesh] | None = None,
    find_missed: bool = True,
    **attrs: Any,
) -> RuleReport:
    """Runs every strategy of `op`'s rule on shards of the example, and compares each rank's result
    with `kernel(*example, **attrs)`. The arrays are NumPy's or PyTorch's.

    Raises ShardingError on a wrong strategy. With `find_missed`, the kernel also runs on cuts that
    the rule does not offer, and the report lists those that work. Use random values, and sizes
    that differ from each other and from 1.
    """
    if not callable(kernel):
        raise TypeError(f"check_rule: kernel must be a function, got {type(kernel).__name__}.")
    _core.get_spmd_rule(op)
    if mesh is None:
        mesh = [_core.make_mesh(**axes) for axes in _MESHES]
    call = Call(kernel, example, attrs)
    report = RuleReport(op)
    with np.errstate(all="ignore"):
        checker = Checker(op, call)
        for each in mesh if isinstance(mesh, Sequence) else [mesh]:
            for strategy in checker.inferences(each):
                report.strategies += 1
                if fault := checker.fault(strategy):
                    raise ShardingError(
                        f"{op}: the rule offers a wrong strategy on mesh {each}:\n"
                        f"  {_describe(strategy.inputs, strategy.outputs)}\n  {fault}"
                    )
        report.missed = list(checker.missed_cuts()) if find_missed else []
        for _ in range(_SHUFFLES if report.missed else 0):  # Weeds out what held by chance.
            confirmed = set(checker.shuffled().missed_cuts())
            report.missed = [cut for cut in report.missed if cut in confirmed]
    return report
