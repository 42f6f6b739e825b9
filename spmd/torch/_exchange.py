"""One rank's side of a change of layout, on torch.distributed."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import torch

from spmd import _core
from spmd._core import DistTensorSpec
from spmd._runtime.shards import Extent
from spmd._runtime.torch_arrays import TorchArrays
from spmd.torch._groups import Groups


class Step:
    """One step of a reshard. Uneven shards are padded where a collective needs equal ones."""

    def __init__(
        self,
        groups: Groups,
        kind: str,
        axes: Sequence[str],
        before: DistTensorSpec,
        after: DistTensorSpec,
    ) -> None:
        self.kind, self.rank, self.dtype = kind, groups.rank, after._long_dtype
        self.op = next(iter((after if kind == "to_partial" else before).partial.values()), "sum")
        if kind in ("slice", "to_partial"):
            self.peers = groups.mesh._group(self.rank, axes)
        else:
            self.group = groups.along(axes)
            self.peers = self.group.peers
        self._held = held = [Extent(before, peer) for peer in self.peers]
        self._wanted = wanted = [Extent(after, peer) for peer in self.peers]
        self.own = own = self.peers.index(self.rank)
        self.shape = wanted[own].shape
        # For each peer: where the part for it lies here, and where the part from it goes.
        self.sent = [(held[own].overlap(b)[0], held[own].overlap_shape(b)) for b in wanted]
        self.received = [(b.overlap(wanted[own])[1], b.overlap_shape(wanted[own])) for b in held]
        self.width = max(math.prod(b.shape) for b in (held if kind == "all_gather" else wanted))

        self.is_first_holder = [block.runs for block in held].index(held[own].runs) == own
        if kind == "permute":  # The n-th holder of a shard serves the n-th rank that wants it.
            takers = defaultdict(list)
            for peer, block in enumerate(wanted):
                takers[block.runs].append(peer)
            self._targets = [takers[block.runs].pop(0) for block in held]
            self.group.meet(groups.device)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if self.kind in ("all_gather", "all_reduce", "reduce_scatter"):
            return together([self], [x])[0]
        result: torch.Tensor = getattr(self, f"_{self.kind}")(x)
        return result

    def _slice(self, x: torch.Tensor) -> torch.Tensor:
        return x[self.sent[self.own][0]]

    def _to_partial(self, x: torch.Tensor) -> torch.Tensor:
        if self.is_first_holder and list(x.shape) == self.shape:
            return x
        padded = TorchArrays().identity(self.op, self.shape, self.dtype)
        if self.is_first_holder:
            padded[self.received[self.own][0]] = x
        return padded

    def _widened(self, x: torch.Tensor) -> torch.Tensor:
        flat = x.reshape(-1)
        return (
            flat
            if len(flat) == self.width
            else torch.cat([flat, flat.new_zeros(self.width - len(flat))])
        )

    def _place(self, pieces: Sequence[torch.Tensor]) -> torch.Tensor:
        result = pieces[0].new_empty(self.shape)
        for piece, (where, shape) in zip(pieces, self.received, strict=True):
            result[where] = piece[: math.prod(shape)].view(shape)
        return result

    def _all_to_all(self, x: torch.Tensor) -> torch.Tensor:
        pieces = [x[where].reshape(-1) for where, _ in self.sent]
        return self._place(self.group.all_to_all(pieces, self._length))

    def _length(self, source: int, target: int) -> int:
        if target == self.own:
            return math.prod(self.received[source][1])
        return math.prod(self._held[source].overlap_shape(self._wanted[target]))

    def _permute(self, x: torch.Tensor) -> torch.Tensor:
        lengths = [math.prod(block.shape) for block in self._held]
        flat = x.contiguous().view(-1)
        return self.group.permute(flat, self._targets, lengths).view(self.shape)


def _reduce(steps: Sequence[Step], tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    first, pairs = steps[0], list(zip(steps, tensors, strict=True))
    if first.kind == "all_reduce":
        result = first.group.all_reduce(torch.cat([x.reshape(-1) for x in tensors]), first.op)
    else:
        peers = range(len(first.peers))
        packed = torch.cat([s._widened(x[s.sent[peer][0]]) for peer in peers for s, x in pairs])
        result = first.group.reduce_scatter(packed, first.op)
    pieces = zip(steps, result.split([step.width for step in steps]), strict=True)
    return [piece[: math.prod(step.shape)].view(step.shape) for step, piece in pieces]


def _gather(steps: Sequence[Step], tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    first = steps[0]
    packed = torch.cat([step._widened(x) for step, x in zip(steps, tensors, strict=True)])
    result = first.group.all_gather(packed)
    columns = result.view(len(first.peers), len(packed)).split([s.width for s in steps], 1)
    return [step._place(column.unbind()) for step, column in zip(steps, columns, strict=True)]


def together(steps: Sequence[Step], tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Runs all-gathers, all-reduces or reduce-scatters of one group and dtype as one collective."""
    return (_gather if steps[0].kind == "all_gather" else _reduce)(steps, tensors)


def route(groups: Groups, src: DistTensorSpec, dst: DistTensorSpec) -> list[Step]:
    return [Step(groups, *step) for step in _core.steps(src, dst)]


def follow(steps: Sequence[Step], x: torch.Tensor) -> torch.Tensor:
    for step in steps:
        x = step(x)
    return x
