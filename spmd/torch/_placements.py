"""Layouts as DTensor's placements, and back.

DTensor cuts in mesh order, each placement working on what the earlier ones left. A split factor
is thus the number of blocks outside a cut that those have not already taken.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from spmd._core import DistTensorSpec, ProcessMesh, ShardingError
from spmd._runtime.shards import Extent

_REDUCTIONS = {"sum": "sum", "max": "max", "min": "min", "prod": "product"}


def _chunk(indices: np.ndarray, count: int, index: int) -> np.ndarray:
    length = -(-len(indices) // count)
    return indices[index * length : (index + 1) * length]


def _agrees(spec: DistTensorSpec, placements: Sequence[Any]) -> bool:
    """Whether DTensor gives each rank our shard. Only uneven strided cuts can differ."""
    mesh = spec._mesh
    ranks = np.reshape(mesh.process_ids, mesh.shape)
    for dim in {p.dim for p in placements if isinstance(p, _StridedShard)}:
        axes = [axis for axis, p in enumerate(placements) if getattr(p, "dim", None) == dim]
        pieces = max(blocks * mesh.shape[axis] for d, axis, blocks in spec._cuts if d == dim)
        if spec.shape[dim] < 0:
            return False
        for coords in itertools.product(*(range(mesh.shape[a]) for a in axes)):
            if spec.shape[dim] % pieces == 0:
                break
            held, position = np.arange(spec.shape[dim]), [0] * mesh.ndim
            for axis, index in zip(axes, coords, strict=True):
                count, position[axis] = getattr(placements[axis], "split_factor", 1), index
                blocks = (_chunk(held, count, block) for block in range(count))
                held = np.concatenate([_chunk(b, mesh.shape[axis], index) for b in blocks])
            [(start, length)] = Extent(spec, int(ranks[tuple(position)])).runs[dim]
            if not np.array_equal(held, np.arange(start, start + length)):
                return False
    return True


def to_placements(spec: DistTensorSpec) -> tuple[Any, ...]:
    """DTensor's placement for each mesh axis. A layout that it cannot express is refused."""
    if not isinstance(spec, DistTensorSpec):
        raise TypeError(f"to_placements takes a DistTensorSpec, got {type(spec).__name__}.")
    sizes, cuts = spec._mesh.shape, spec._cuts
    placements: list[Any] = [Replicate()] * len(sizes)
    for axis, op in spec.partial.items():
        placements[axis] = Partial(_REDUCTIONS[op])
    for index, (dim, axis, blocks) in enumerate(cuts):
        taken = math.prod(sizes[a] for d, a, _ in cuts[:index] if d == dim and a < axis)
        is_plain = blocks == taken or sizes[axis] == 1
        placements[axis] = (
            Shard(dim) if is_plain else _StridedShard(dim, split_factor=blocks // taken)
        )
    for dim, runs in enumerate(
        spec._runs(spec._mesh.process_ids[0]) if -1 not in spec.shape else ()
    ):
        own = [
            p
            for p, n in zip(placements, sizes, strict=True)
            if n > 1 and getattr(p, "dim", None) == dim
        ]
        if len(runs) > 1 and any(isinstance(p, _StridedShard) for p in own[:-1]):
            raise ShardingError(
                f"DTensor cannot express {spec}: it gathers dim {dim} in the wrong order if "
                "several axes cut it under a stride. Cut that dim over one axis."
            )
    if not _agrees(spec, placements):
        raise ShardingError(
            f"DTensor cannot express {spec}: its uneven shards differ from these unless a dim's "
            f"axes are in mesh order, {spec._mesh.dim_names}. Reorder them, or pad the dim."
        )
    return tuple(placements)


def mesh_of(device_mesh: Any) -> ProcessMesh:
    return ProcessMesh(device_mesh.mesh.tolist(), device_mesh.mesh_dim_names)


def _insert_cut(items: list[Any], axis: str, size: int, split_factor: int) -> None:
    """`items` is a dim's axes and numbers of blocks, outermost first."""
    for index, item in enumerate(items):
        if isinstance(item, str):
            continue
        if split_factor % item:
            if item % (split_factor * size):
                raise ShardingError(f"spec_of: the split factor {split_factor} fits no layout.")
            items[index : index + 1] = [split_factor, axis, item // (split_factor * size)]
            return
        split_factor //= item
    items += [split_factor, axis]


def spec_of_dtensor(tensor: Any, mesh: ProcessMesh | None = None) -> DistTensorSpec:
    mesh = mesh or mesh_of(tensor.device_mesh)
    dims: list[list[Any]] = [[] for _ in tensor.shape]
    pending: dict[str, list[str]] = {}
    names = {theirs: ours for ours, theirs in _REDUCTIONS.items()}
    for axis, size, placement in zip(mesh.dim_names, mesh.shape, tensor.placements, strict=True):
        if isinstance(placement, Shard | _StridedShard):
            _insert_cut(dims[placement.dim], axis, size, getattr(placement, "split_factor", 1))
        elif type(placement) is Partial and placement.reduce_op in names:
            pending.setdefault(names[placement.reduce_op], []).append(axis)
        elif not placement.is_replicate():
            raise ShardingError(f"spec_of: no layout stands for {placement!r}; redistribute first.")
    order = getattr(tensor._spec, "shard_order", None) or ()
    for entry in (e for e in order if list(e.mesh_dims) != sorted(e.mesh_dims)):
        dims[entry.tensor_dim] = [mesh.dim_names[axis] for axis in entry.mesh_dims]
    if len(pending) > 1:
        raise ShardingError(f"spec_of: a layout has one pending reduction, got {list(pending)}.")
    partial = "".join(f"{{{op}:{','.join(axes)}}}" for op, axes in pending.items())
    spec = DistTensorSpec(list(tensor.shape), dtype=tensor.dtype)
    spec = spec._placed(mesh, f"{mesh._layout(dims)}{partial}")
    if not _agrees(spec, tensor.placements):
        raise ShardingError(f"spec_of: no layout stands for {tensor.placements} on {spec.shape}.")
    return spec


def in_mesh_order(spec: DistTensorSpec) -> DistTensorSpec:
    """The same axes on the same dims, in plain `Shard`s: every part of DTensor handles those."""
    names, cuts = spec._mesh.dim_names, sorted((axis, dim) for dim, axis, _ in spec._cuts)
    dims = [[names[axis] for axis, d in cuts if d == dim] for dim in range(spec.ndim)]
    _, brace, partial = str(spec.layout).partition("{")
    return spec._placed(spec._mesh, f"{spec._mesh._layout(dims)}{brace}{partial}")
