"""The ranks along some mesh axes, and collectives among them.

Every process of a job must take part in making a process group. So a mesh that is only a slice of
the job makes none: its collectives over several axes go along one axis at a time, through the
groups that its DeviceMesh already has.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from spmd._core import ProcessMesh

_OPS = {
    "sum": dist.ReduceOp.SUM,
    "max": dist.ReduceOp.MAX,
    "min": dist.ReduceOp.MIN,
    "prod": dist.ReduceOp.PRODUCT,
}


def _current(*names: str) -> Any:
    """A function of torch.distributed, by the newest name that this version knows."""
    return next(getattr(dist, name) for name in names if hasattr(dist, name))


class _Hop:
    """One process group. Its members go by their order in the mesh, which may not be its own."""

    def __init__(self, group: Any, members: Sequence[int]) -> None:
        self.group, self.members, self.size = group, list(members), len(members)
        self._order = [self.members.index(rank) for rank in dist.get_process_group_ranks(group)]
        self._is_in_order = self._order == sorted(self._order)

    def all_gather(self, flat: torch.Tensor) -> torch.Tensor:
        result = flat.new_empty(self.size * len(flat))
        _current("all_gather_single", "all_gather_into_tensor")(result, flat, self.group)
        if self._is_in_order:
            return result
        return result.view(self.size, len(flat))[np.argsort(self._order).tolist()].reshape(-1)

    def reduce_scatter(self, flat: torch.Tensor, op: str) -> torch.Tensor:
        result = flat.new_empty(len(flat) // self.size)
        if not self._is_in_order:
            flat = flat.view(self.size, len(result))[self._order].reshape(-1)
        _current("reduce_scatter_single", "reduce_scatter_tensor")(
            result, flat, _OPS[op], self.group
        )
        return result

    def all_to_all(
        self, pieces: Sequence[torch.Tensor], lengths: Sequence[int]
    ) -> list[torch.Tensor]:
        sent, expected = [pieces[i] for i in self._order], [lengths[i] for i in self._order]
        arrived = sent[0].new_empty(sum(expected))
        dist.all_to_all_single(arrived, torch.cat(sent), expected, list(map(len, sent)), self.group)
        received = dict(zip(self._order, arrived.split(expected), strict=True))
        return [received[i] for i in range(self.size)]


class Group:
    """`peers` are the plan's ranks in mesh order. Flat tensors hold their parts in that order."""

    def __init__(self, hops: Sequence[_Hop], peers: Sequence[int], rank: int) -> None:
        self._hops, self.peers = hops, list(peers)
        self.own = self.peers.index(rank)
        self._has_met = False

    def all_reduce(self, tensor: torch.Tensor, op: str) -> torch.Tensor:
        """In place."""
        for hop in self._hops:
            dist.all_reduce(tensor, _OPS[op], hop.group)
        return tensor

    def broadcast(self, tensor: torch.Tensor) -> None:
        """From the first peer, in place."""
        for hop in self._hops:
            dist.broadcast(tensor, hop.members[0], hop.group)

    def all_gather(self, flat: torch.Tensor) -> torch.Tensor:
        for hop in reversed(self._hops):
            flat = hop.all_gather(flat)
        return flat

    def reduce_scatter(self, flat: torch.Tensor, op: str) -> torch.Tensor:
        for hop in self._hops:
            flat = hop.reduce_scatter(flat, op)
        return flat

    def all_to_all(
        self, pieces: Sequence[torch.Tensor], length: Callable[[int, int], int]
    ) -> list[torch.Tensor]:
        """`length(source, target)` is that of the piece which one peer has for another."""
        places = list(itertools.product(*(range(hop.size) for hop in self._hops)))
        own, number = places[self.own], {place: index for index, place in enumerate(places)}
        held = {(own, target): piece for target, piece in zip(places, pieces, strict=True)}
        for axis, hop in enumerate(self._hops):
            # Each piece moves to its target's position along this axis.
            sent = [[held[k] for k in sorted(held) if k[1][axis] == i] for i in range(hop.size)]
            targets = [place for place in places if place[: axis + 1] == own[: axis + 1]]
            sources = [place for place in places if place[axis + 1 :] == own[axis + 1 :]]
            coming = [
                [(source, target) for source in sources if source[axis] == i for target in targets]
                for i in range(hop.size)
            ]
            lengths = [[length(number[s], number[t]) for s, t in keys] for keys in coming]
            bundles = [parts[0] if len(parts) == 1 else torch.cat(parts) for parts in sent]
            arrived = hop.all_to_all(bundles, list(map(sum, lengths)))
            held = {}
            for keys, bundle, sizes in zip(coming, arrived, lengths, strict=True):
                held.update(zip(keys, bundle.split(sizes), strict=True))
        return [held[source, own] for source in places]

    def meet(self, device: torch.device) -> None:
        """NCCL needs all of a group's ranks in its first call, and a permute may leave some out."""
        if not self._has_met:
            self.all_reduce(torch.zeros(1, device=device), "sum")
        self._has_met = True

    def permute(
        self, flat: torch.Tensor, targets: Sequence[int], lengths: Sequence[int]
    ) -> torch.Tensor:
        """Each peer sends its tensor, of `lengths[peer]` elements, to `targets[peer]`."""
        source, target = targets.index(self.own), targets[self.own]
        if len(self._hops) > 1:
            pieces = [flat if peer == target else flat[:0] for peer in range(len(targets))]
            return self.all_to_all(pieces, lambda s, t: lengths[s] * (targets[s] == t))[source]
        if source == self.own:
            return flat.clone()
        [hop], arrived = self._hops, flat.new_empty(lengths[source])
        transfers = [
            dist.P2POp(call, tensor, hop.members[peer], hop.group)
            for call, tensor, peer in ((dist.isend, flat, target), (dist.irecv, arrived, source))
            if len(tensor)
        ]
        for work in dist.batch_isend_irecv(transfers) if transfers else ():
            work.wait()
        return arrived


class Groups:
    """The group along each set of axes. All ranks must ask for them in the same order.

    A plan's ranks stand for the processes at the same positions of the device mesh.
    """

    def __init__(self, mesh: ProcessMesh, device_mesh: Any) -> None:
        self.mesh, self.device_mesh = mesh, device_mesh
        self._processes = dict(
            zip(mesh.process_ids, device_mesh.mesh.flatten().tolist(), strict=True)
        )
        self.rank = next(r for r, process in self._processes.items() if process == dist.get_rank())
        self.device = torch.device(device_mesh.device_type)
        if self.device.type != "cpu":
            index = torch.get_device_module(self.device).current_device()
            self.device = torch.device(self.device.type, index)
        self._groups: dict[tuple[str, ...], Group] = {}

    def along(self, axes: Sequence[str]) -> Group:
        key = tuple(name for name in self.mesh.dim_names if name in axes)
        if key not in self._groups:
            self._groups[key] = Group(self._hops(key), self.mesh._group(self.rank, key), self.rank)
        return self._groups[key]

    def processes_along(self, axes: Sequence[str]) -> list[int]:
        return self._members(self.rank, axes)

    def _members(self, rank: int, axes: Sequence[str]) -> list[int]:
        return [self._processes[peer] for peer in self.mesh._group(rank, axes)]

    def _hops(self, axes: Sequence[str]) -> list[_Hop]:
        if len(axes) == 1 or self.mesh.size < dist.get_world_size():
            index = self.mesh.dim_names.index
            return [
                _Hop(self.device_mesh.get_group(index(axis)), self.processes_along([axis]))
                for axis in axes
            ]
        everyone = {tuple(sorted(self._members(rank, axes))) for rank in self.mesh.process_ids}
        group, _ = dist.new_subgroups_by_enumeration([list(ranks) for ranks in sorted(everyone)])
        return [_Hop(group, self.processes_along(axes))]
