"""One rank's side of a change of layout, on torch.distributed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from spmd import _core
from spmd._core import DistTensorSpec, ProcessMesh
from spmd._runtime.shards import Block
from spmd._runtime.torch_arrays import TorchArrays

_OPS = {
    "sum": dist.ReduceOp.SUM,
    "max": dist.ReduceOp.MAX,
    "min": dist.ReduceOp.MIN,
    "prod": dist.ReduceOp.PRODUCT,
}


def _current(*names: str) -> Any:
    """A function of torch.distributed, by the newest name that this version knows."""
    return next(getattr(dist, name) for name in names if hasattr(dist, name))


class Groups:
    """The process group along each set of axes. All ranks must ask for them in the same order."""

    def __init__(self, mesh: ProcessMesh, device_mesh: Any) -> None:
        self.mesh, self.device_mesh, self.rank = mesh, device_mesh, dist.get_rank()
        self._groups: dict[tuple[str, ...], Any] = {
            (name,): device_mesh.get_group(axis) for axis, name in enumerate(mesh.dim_names)
        }

    def along(self, axes: Sequence[str]) -> Any:
        key = tuple(axes)
        if key not in self._groups:
            everyone = {tuple(self.mesh._group(rank, axes)) for rank in self.mesh.process_ids}
            self._groups[key], _ = dist.new_subgroups_by_enumeration(
                [list(g) for g in sorted(everyone)]
            )
        return self._groups[key]


def all_reduce(tensor: torch.Tensor, op: str, group: Any) -> torch.Tensor:
    result = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(result, _OPS[op], group)
    return result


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
        self.op = next(iter((after if kind == "pad" else before).partial.values()), "sum")
        self.group = None if kind in ("slice", "pad") else groups.along(axes)
        self.peers = groups.mesh._group(self.rank, axes)
        if self.group is not None:
            self.peers = dist.get_process_group_ranks(self.group)
        held = [Block(before, peer) for peer in self.peers]
        wanted = [Block(after, peer) for peer in self.peers]
        self.own = own = self.peers.index(self.rank)
        self.shape = wanted[own].shape
        # For each peer: where the part for it lies here, and where the part from it goes.
        self.sent = [(held[own].overlap(b)[0], held[own].overlap_shape(b)) for b in wanted]
        self.received = [(b.overlap(wanted[own])[1], b.overlap_shape(wanted[own])) for b in held]
        self.width = max(math.prod(b.shape) for b in (held if kind == "all_gather" else wanted))

        holders = [i for i, block in enumerate(held) if block.runs == held[own].runs]
        self.is_first_holder = holders[0] == own
        if kind == "permute":  # The n-th holder of a shard serves the n-th rank that wants it.
            takers = [i for i, block in enumerate(wanted) if block.runs == held[own].runs]
            rivals = [i for i, block in enumerate(wanted) if block.runs == wanted[own].runs]
            givers = [i for i, block in enumerate(held) if block.runs == wanted[own].runs]
            self.target = self.peers[takers[holders.index(own)]]
            self.source = self.peers[givers[rivals.index(own)]]

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if self.kind in ("all_gather", "all_reduce", "reduce_scatter"):
            return together([self], [x])[0]
        result: torch.Tensor = getattr(self, f"_{self.kind}")(x)
        return result

    def _slice(self, x: torch.Tensor) -> torch.Tensor:
        return x[self.sent[self.own][0]]

    def _pad(self, x: torch.Tensor) -> torch.Tensor:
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
        lengths = [math.prod(shape) for _, shape in self.received]
        arrived = x.new_empty(sum(lengths))
        dist.all_to_all_single(
            arrived, torch.cat(pieces), lengths, [len(p) for p in pieces], self.group
        )
        return self._place(arrived.split(lengths))

    def _permute(self, x: torch.Tensor) -> torch.Tensor:
        arrived, transfers = x.new_empty(self.shape), []
        if self.target != self.rank and x.numel():
            transfers.append(dist.P2POp(dist.isend, x.contiguous(), self.target, self.group))
        if self.source != self.rank and arrived.numel():
            transfers.append(dist.P2POp(dist.irecv, arrived, self.source, self.group))
        for work in dist.batch_isend_irecv(transfers) if transfers else ():
            work.wait()
        return x.clone() if self.source == self.rank else arrived


def _reduce(steps: Sequence[Step], tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    first, pairs = steps[0], list(zip(steps, tensors, strict=True))
    if first.kind == "all_reduce":
        result = torch.cat([x.reshape(-1) for x in tensors])
        dist.all_reduce(result, _OPS[first.op], first.group)
    else:
        peers = range(len(first.peers))
        packed = torch.cat([s._widened(x[s.sent[peer][0]]) for peer in peers for s, x in pairs])
        result = packed.new_empty(sum(step.width for step in steps))
        scatter = _current("reduce_scatter_single", "reduce_scatter_tensor")
        scatter(result, packed, _OPS[first.op], first.group)
    pieces = zip(steps, result.split([step.width for step in steps]), strict=True)
    return [piece[: math.prod(step.shape)].view(step.shape) for step, piece in pieces]


def _gather(steps: Sequence[Step], tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    first = steps[0]
    packed = torch.cat([step._widened(x) for step, x in zip(steps, tensors, strict=True)])
    result = packed.new_empty(len(first.peers) * len(packed))
    _current("all_gather_single", "all_gather_into_tensor")(result, packed, first.group)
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
