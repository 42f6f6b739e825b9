"""Merges the collectives of many parameters, or of their gradients, into few."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from spmd.torch._exchange import Step, follow, gather_together, reduce_together

BUCKET_BYTES = 25 << 20


def _key(step: Step) -> tuple[Any, ...]:
    return step.kind, step.axes, step.dtype


class Reductions:
    """Holds back the reductions of finished gradients until a bucket is full."""

    def __init__(self, deliver: Callable[[int, torch.Tensor], None]) -> None:
        self._deliver = deliver
        self._waiting: dict[Any, list[tuple[Step, torch.Tensor, int]]] = {}

    def add(self, step: Step, gradient: torch.Tensor, slot: int) -> None:
        bucket = self._waiting.setdefault(_key(step), [])
        bucket.append((step, gradient, slot))
        if sum(member.buffer_bytes for member, _, _ in bucket) >= BUCKET_BYTES:
            self._run(_key(step))

    def flush(self) -> None:
        for key in sorted(self._waiting):
            self._run(key)

    def _run(self, key: Any) -> None:
        steps, gradients, slots = zip(*self._waiting.pop(key), strict=True)
        for slot, total in zip(slots, reduce_together(steps, gradients), strict=True):
            self._deliver(slot, total)


class Gathers:
    """With each parameter that it gathers, gathers those needed next, up to a bucket's worth."""

    def __init__(self, moves: Iterable[tuple[int, int, Sequence[Step]]]) -> None:
        """`moves` holds (source, slot, steps), in the order that the slots are needed."""
        self._moves = {slot: (source, steps) for source, slot, steps in moves}
        self._buckets: dict[int, list[int]] = {}  # By the slot that is needed first.
        filling: dict[Any, tuple[list[int], int]] = {}
        for slot, (_, steps) in self._moves.items():
            if [step.kind for step in steps if step.group is not None] != ["all_gather"] or steps[
                -1
            ].group is None:
                continue
            members, size = filling.get(_key(steps[-1]), ([], BUCKET_BYTES))
            if size >= BUCKET_BYTES:
                members, size = self._buckets.setdefault(slot, []), 0
            members.append(slot)
            filling[_key(steps[-1])] = members, size + steps[-1].buffer_bytes

    def __contains__(self, slot: int) -> bool:
        return slot in self._moves

    def take(
        self, slot: int, sources: Mapping[int, torch.Tensor], ready: dict[int, torch.Tensor]
    ) -> torch.Tensor:
        """`ready` holds what one pass has gathered ahead."""
        if slot in self._buckets:
            moves = [self._moves[member] for member in self._buckets[slot]]
            shards = [follow(steps[:-1], sources[source]) for source, steps in moves]
            gathered = gather_together([steps[-1] for _, steps in moves], shards)
            ready.update(zip(self._buckets[slot], gathered, strict=True))
        source, steps = self._moves[slot]
        return ready.pop(slot) if slot in ready else follow(steps, sources[source])
