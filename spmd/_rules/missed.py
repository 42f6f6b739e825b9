"""Finds the cuts that would have been right, and that a rule does not offer."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from spmd import _core
from spmd._core import DistTensorSpec, Inference, ProcessMesh
from spmd._rules.example import Example, describe
from spmd._runtime import shards
from spmd._runtime.arrays import NUMPY
from spmd._runtime.call import Local, as_list

_MOST_CUTS_TRIED = 256
_SHUFFLES = 3


def missed_cuts(example: Example) -> list[str]:
    missed = list(_cuts_that_work(example))
    for _ in range(_SHUFFLES if missed else 0):  # Weeds out what held by chance.
        confirmed = set(_cuts_that_work(example.shuffled()))
        missed = [cut for cut in missed if cut in confirmed]
    return missed


def _cuts_that_work(example: Example) -> Iterator[str]:
    """Tries cutting one dim of each input over two ranks, with the attrs as they are."""
    mesh = _core.make_mesh(x=2)
    offered = example.inferences(mesh)
    plain = offered[0]
    if plain._is_random or plain._is_in_place:
        return
    known = {tuple(str(spec._reduced) for spec in op.inputs) for op in offered}
    operands = zip(plain.inputs, plain._unread, strict=True)
    choices = [[spec] if is_unread else [spec, *_cuts(spec, mesh)] for spec, is_unread in operands]
    for specs in itertools.islice(itertools.product(*choices), _MOST_CUTS_TRIED):
        if tuple(map(str, specs)) in known:
            continue
        outputs = _layouts_that_work(example, plain, specs)
        if outputs is not None:
            yield describe(specs, outputs)


def _layouts_that_work(
    example: Example, plain: Inference, specs: Sequence[DistTensorSpec]
) -> list[DistTensorSpec] | None:
    xp, mesh = example.xp, plain._mesh
    cut = list(map(functools.partial(shards.split, xp), example.call.tensors(plain), specs))
    calls = [Local(xp, plain, example.call, r, [s[r] for s in cut]).placed() for r in (0, 1)]
    try:
        for call in calls:  # Some kernels trust their shapes, and would overrun memory.
            typed = example.typed(call, mesh)
            _core.infer(example.op, *typed.args, **typed.kwargs)
        results = [as_list(call.mapped(example.copy).run()) for call in calls]
        pieces = [[example.whole(piece) for piece in pair] for pair in zip(*results, strict=True)]
    except Exception:
        return None
    found = []
    for index, (spec, pair) in enumerate(zip(plain.outputs, pieces, strict=False)):
        if plain._placeholders[index]:
            continue
        expected = example.expected[index]
        if expected.size == 0 or -1 in spec.shape:
            return None
        for layout, whole in _ways_to_join(*pair):
            if not example.compare(index, whole, expected, spec._long_dtype):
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
