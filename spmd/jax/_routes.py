"""The layouts through which an array is led on its way from one to another."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.sharding import PartitionSpec

from spmd import _core
from spmd._core import DistTensorSpec, ShardingError
from spmd.jax._sharding import partition_spec


class Placement(NamedTuple):
    cuts: Any  # A PartitionSpec.
    is_partial: bool


Route = tuple[Placement, ...]


def _axes_by_dim(cuts: Any) -> list[list[str]]:
    return [[entry] if isinstance(entry, str) else list(entry or ()) for entry in cuts]


def _single_moves(source: Any, target: Any) -> Iterator[Any]:
    """The cuts after each move of one dim's innermost axes to their place in another dim."""
    held, wanted = _axes_by_dim(source), _axes_by_dim(target)
    while True:
        moves = (
            (giver, taker, count)
            for giver in held
            for count in range(len(giver), 0, -1)
            for taker, goal in zip(held, wanted, strict=True)
            if taker is not giver and taker + giver[-count:] == goal[: len(taker) + count]
        )
        if (move := next(moves, None)) is None:
            return
        giver, taker, count = move
        taker += giver[-count:]
        del giver[-count:]
        yield PartitionSpec(*(tuple(axes) or None for axes in held))


def stops(source: DistTensorSpec, target: DistTensorSpec) -> list[Placement]:
    """The layouts between the two, if the plan's way moves a cut to another dim.

    Asked to move cuts to several dims at once, XLA gathers the whole array and slices it again. So
    `[_, _, (dp,tp)]` goes to `[tp, dp, _]` through `[tp, _, dp]`.
    """
    steps, found = _core.steps(source, target), []
    if not any(kind in ("all_to_all", "permute") for kind, *_ in steps):
        return []
    for kind, _, before, after in steps:
        with contextlib.suppress(ShardingError):  # XLA finds its own way past a strided stop.
            cuts = partition_spec(after)
            moves = _single_moves(partition_spec(before), cuts) if kind == "all_to_all" else ()
            found += [Placement(each, bool(after.partial)) for each in (*moves, cuts)]
    return [stop for stop in dict.fromkeys(found) if stop.cuts != partition_spec(target)]
