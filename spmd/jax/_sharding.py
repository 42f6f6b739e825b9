"""Layouts as `NamedSharding`s."""

from __future__ import annotations

import math
from typing import Any

from jax.sharding import NamedSharding, PartitionSpec

from spmd._core import DistTensorSpec, ProcessMesh, ShardingError


def check_mesh(caller: str, subject: str, mesh: ProcessMesh, jax_mesh: Any) -> None:
    if list(jax_mesh.shape.items()) != list(zip(mesh.dim_names, mesh.shape, strict=True)):
        raise ShardingError(f"{caller}: {subject} is on mesh {mesh}, not {dict(jax_mesh.shape)}.")


def partition_spec(spec: DistTensorSpec) -> Any:
    """The spec's cuts. Whether it is partial does not count."""
    mesh = spec._mesh
    dims: list[list[int]] = [[] for _ in spec.shape]
    for dim, axis, blocks in spec._cuts:
        if blocks != math.prod(mesh.shape[outer] for outer in dims[dim]):
            raise ShardingError(f"JAX has no strided cut, as on dim {dim} of {spec}.")
        if spec.shape[dim] > 0 and spec.shape[dim] % (blocks * mesh.shape[axis]):
            raise ShardingError(f"JAX has no uneven cut, as on dim {dim} of {spec}.")
        dims[dim].append(axis)
    names = [tuple(mesh.dim_names[axis] for axis in axes) for axes in dims]
    return PartitionSpec(*(n[0] if len(n) == 1 else n or None for n in names))


def to_sharding(spec: DistTensorSpec, jax_mesh: Any) -> Any:
    """The sharding in which the device at each position of `jax_mesh` holds the shard of the rank
    at that position of the spec's mesh. A layout that JAX cannot express is refused."""
    if not isinstance(spec, DistTensorSpec) or not hasattr(jax_mesh, "axis_names"):
        kinds = f"{type(spec).__name__} and {type(jax_mesh).__name__}"
        raise TypeError(f"to_sharding takes a DistTensorSpec and a jax Mesh, got {kinds}.")
    check_mesh("to_sharding", str(spec), spec._mesh, jax_mesh)
    if spec.partial:
        raise ShardingError(
            f"to_sharding: {spec} is partial, which a JAX sharding is not; reduce it."
        )
    try:
        return NamedSharding(jax_mesh, partition_spec(spec))
    except ShardingError as error:
        raise ShardingError(f"to_sharding: {error}") from None


def spec_of_array(array: Any) -> DistTensorSpec:
    """Ranks are device ids."""
    sharding = array.sharding
    if not isinstance(sharding, NamedSharding):
        raise ShardingError(f"spec_of: the array needs a NamedSharding, got {sharding}.")
    mesh = ProcessMesh(sharding.mesh.device_ids, sharding.mesh.axis_names)
    entries = [sharding.spec[dim] for dim in range(len(sharding.spec))]
    layout = str(mesh._layout(entries + [None] * (array.ndim - len(entries))))
    if pending := getattr(sharding.spec, "unreduced", None):
        layout += f"{{sum:{','.join(pending)}}}"
    return DistTensorSpec(list(array.shape), dtype=array.dtype.name)._placed(mesh, layout)
