"""A plan's instructions, as the core orders them.

They read and write slots, each of which holds one tensor in one layout. Gradients have slots of
their own, and writing to one adds to it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from spmd import _core
from spmd._core import DistTensorSpec, Inference


class Move(NamedTuple):
    source: int
    target: int
    before: DistTensorSpec
    after: DistTensorSpec
    bucket: int | None  # The last steps of a bucket's moves run as one collective.

    @property
    def reads(self) -> list[int]:
        return [self.source]


class Regather(Move):
    """Gathers a parameter into its forward slot again."""


class Run(NamedTuple):
    node: int
    reads: list[int]
    writes: list[int]
    op: Inference


class Differentiate(NamedTuple):
    node: int
    input_gradients: list[int]  # Slots, or -1 where there is no gradient.
    output_gradients: list[int]


class Replay(NamedTuple):
    """Repeats these forward instructions, to make a block's activations again."""

    indices: list[int]


class Training(NamedTuple):
    """What a plan says of its backward pass, beyond what follows from the forward one."""

    recomputed: list[str]  # Blocks.
    kept: list[int]  # The parameters that stay gathered.
    pending: dict[int, list[str]]  # By node: the idle axes along which gradients stay partial.
    meetings: dict[int, str]  # By value: the layout in which its gradient's terms are added up.


_KINDS: dict[str, Any] = {
    "move": Move,
    "regather": Regather,
    "run": Run,
    "differentiate": Differentiate,
    "replay": Replay,
}


def forward(plan: _core.Plan) -> list[Move | Run]:
    return [_KINDS[kind](*fields) for kind, *fields in plan.forward()]


def backward(plan: _core.Plan) -> list[Move | Differentiate | Replay]:
    return [_KINDS[kind](*fields) for kind, *fields in plan.backward()]


def ops(plan: _core.Plan) -> list[Inference]:
    """How each node runs."""
    return [step.op for step in forward(plan) if isinstance(step, Run)]


def training(plan: _core.Plan) -> Training:
    """Empty for a plan that is not for training."""
    return Training(*(plan.training() or ([], [], {}, {})))
