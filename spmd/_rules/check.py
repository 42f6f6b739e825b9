"""Proves a rule by running each of its strategies on shards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from spmd import _core
from spmd._core import Inference, ProcessMesh, ShardingError
from spmd._rules.example import Example, describe
from spmd._rules.missed import missed_cuts
from spmd._runtime import shards
from spmd._runtime.call import Call
from spmd._runtime.execute import run_op

# Two ranks, three for uneven and empty shards, and two axes for the ways that cuts combine.
_MESHES = ({"x": 2}, {"x": 3}, {"x": 2, "y": 2})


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


def _fault(example: Example, op: Inference) -> str | None:
    """What is wrong with a strategy, if anything."""
    xp = example.xp
    inputs = [
        {r: xp.copy(a) for r, a in shards.split_randomly(xp, whole, spec, example.rng).items()}
        for whole, spec in zip(example.call.tensors(op), op.inputs, strict=True)
    ]
    if len(op.outputs) != len(example.expected):
        return f"it has {len(op.outputs)} outputs, but the kernel returns {len(example.expected)}"
    try:
        results = run_op(xp, op, example.call, inputs)
    except Exception as error:
        return f"it fails on shards with {type(error).__name__}: {error}"
    for index, (spec, result) in enumerate(zip(op.outputs, results, strict=True)):
        if op._placeholders[index]:
            continue
        expected = example.expected[index]
        if -1 in spec.shape:
            spec.shape = expected.shape
        if tuple(spec.shape) != expected.shape:
            return f"output {index} has shape {spec.shape}, not {list(expected.shape)}"
        if op._is_random:  # The values are free, but replicas must agree.
            expected = xp.to_numpy(shards.join(xp, result, spec))
        for rank, local in shards.reshard(xp, result, spec, spec._reduced).items():
            own = shards.Block(spec, rank).take_from(expected)
            if problem := example.compare(index, xp.to_numpy(local), own, spec._long_dtype):
                return f"on rank {rank}, output {index} {problem}"
    return None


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
        whole = Example(op, call)
        for each in mesh if isinstance(mesh, Sequence) else [mesh]:
            for strategy in whole.inferences(each):
                report.strategies += 1
                if fault := _fault(whole, strategy):
                    raise ShardingError(
                        f"{op}: the rule offers a wrong strategy on mesh {each}:\n"
                        f"  {describe(strategy.inputs, strategy.outputs)}\n  {fault}"
                    )
        report.missed = missed_cuts(whole) if find_missed else []
    return report
