"""Finds the cuts that would have been right, and that a rule does not offer."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from spmd import _core
from spmd._core import DistTensorSpec, Inference, ProcessMesh
from spmd._rules.example import Example, describe
from spmd._runtime import shards
from spmd._runtime.arrays import NUMPY, Shards
from spmd._runtime.call import Call, Local, as_list

if TYPE_CHECKING:
    from spmd._rules.gradients import Backward, Gradients

_MOST_CUTS_TRIED = 256
_SHUFFLES = 3


def missed_cuts(example: Example, gradients: Gradients | None) -> list[str]:
    missed = list(_cuts_that_work(example, gradients))
    for _ in range(_SHUFFLES if missed else 0):  # Weeds out what held by chance.
        confirmed = set(_cuts_that_work(example.shuffled(), None))
        missed = [cut for cut in missed if cut in confirmed]
    return missed


def _cuts_that_work(example: Example, gradients: Gradients | None) -> Iterator[str]:
    """Tries cutting one dim of each input over two ranks, with the attrs as they are."""
    mesh = _core.make_mesh(x=2)
    offered = example.inferences(mesh)
    plain = offered[0]
    if plain._is_random or plain._is_in_place:
        return
    known = {tuple(str(spec._reduced) for spec in op.inputs) for op in offered}
    choices = [
        [spec] if position in plain.unread_inputs else [spec, *_cuts(spec, mesh)]
        for position, spec in enumerate(plain.inputs)
    ]
    for specs in itertools.islice(itertools.product(*choices), _MOST_CUTS_TRIED):
        if tuple(map(str, specs)) in known:
            continue
        outputs = _layouts_that_work(example, plain, specs)
        if outputs is None:
            continue
        backward = gradients.backward(plain) if gradients else None
        if backward is None or _gradients_work(example, backward, specs, outputs):
            real = zip(outputs, plain._placeholders, strict=False)
            yield describe(specs, [spec for spec, is_placeholder in real if not is_placeholder])


def _split(example: Example, plain: Inference, specs: Sequence[DistTensorSpec]) -> list[Shards]:
    wholes = example.call.tensors(plain)
    cut = map(functools.partial(shards.split, example.xp), wholes, specs)
    return [{rank: example.copy(local) for rank, local in each.items()} for each in cut]


def _calls(example: Example, plain: Inference, inputs: Sequence[Shards]) -> list[Call]:
    parts = [Local(example.xp, plain, example.call, r, [s[r] for s in inputs]) for r in (0, 1)]
    return [local.placed() for local in parts]


def _gradient_spec(spec: DistTensorSpec) -> DistTensorSpec:
    if spec._cuts or spec.partial:
        return spec._reduced
    return spec._placed(spec._mesh, _pending("sum", spec.ndim))


def _gradients_work(
    example: Example,
    backward: Backward,
    inputs: Sequence[DistTensorSpec],
    outputs: Sequence[DistTensorSpec],
) -> bool:
    if any(spec._blocks_gradients for spec in outputs):
        return True
    calls = _calls(example, backward.op, backward.tracked(_split(example, backward.op, inputs)))
    try:
        results = zip(*(as_list(call.run()) for call in calls), strict=True)
        specs = [list(map(_gradient_spec, each)) for each in (inputs, outputs)]
        backward.check([dict(enumerate(pair)) for pair in results], *specs)
    except Exception:
        return False
    return True


def _layouts_that_work(
    example: Example, plain: Inference, specs: Sequence[DistTensorSpec]
) -> list[DistTensorSpec] | None:
    mesh, calls = plain._mesh, _calls(example, plain, _split(example, plain, specs))
    try:
        for call in calls:  # Some kernels trust their shapes, and would overrun memory.
            typed = example.typed(call, mesh)
            _core.infer(example.op, *typed.args, **typed.kwargs)
        results = [as_list(call.run()) for call in calls]
        pieces = [[example.whole(piece) for piece in pair] for pair in zip(*results, strict=True)]
    except Exception:
        return None
    found = []
    for index, (spec, pair) in enumerate(zip(plain.outputs, pieces, strict=False)):
        if plain._placeholders[index]:
            found.append(spec)
            continue
        expected = example.expected[index]
        if expected.whole.size == 0 or -1 in spec.shape:
            return None
        for layout, whole in _ways_to_join(*pair):
            if expected.matches(whole, spec._long_dtype):
                found.append(spec._placed(mesh, layout))
                break
        else:
            return None
    return found


def _cut_at(dim: int, rank: int) -> list[str | None]:
    return ["x" if d == dim else None for d in range(rank)]


def _pending(op: str, rank: int) -> str:
    return f"[{', '.join('_' * rank)}]{{{op}:x}}"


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
            yield _pending(op, a.ndim), np.asarray(NUMPY.combine(op, a, b))
