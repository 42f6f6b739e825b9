"""Specs of other frameworks' tensors. A framework is loaded already if its tensor is here."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from spmd._core import DistTensorSpec, ProcessMesh, ShardingError
from spmd._modes.dynamic import DistTensor


def _paddle_spec(tensor: Any) -> DistTensorSpec:
    if not tensor.is_dist():
        raise ShardingError("spec_of: the Paddle tensor is on no mesh; use shard_tensor first.")
    theirs = tensor.process_mesh
    mesh = ProcessMesh(np.reshape(theirs.process_ids, theirs.shape), list(theirs.dim_names))
    dims: list[list[str]] = [[] for _ in tensor.shape]
    pending: dict[str, list[str]] = {}
    for axis, placement in zip(mesh.dim_names, tensor.placements, strict=False):
        if placement.is_partial():
            op = placement.reduce_type().name.removeprefix("kRed").lower()
            pending.setdefault(op, []).append(axis)
        elif placement.is_shard():
            if not hasattr(placement, "get_dim") or placement.get_split_factor() != 1:
                raise ShardingError(f"spec_of: Paddle's placement {placement} is not supported.")
            dims[placement.get_dim()].append(axis)
    text = ", ".join(f"({','.join(axes)})" for axes in dims)
    partial = "".join(f"{{{op}:{','.join(axes)}}}" for op, axes in pending.items())
    dtype = str(tensor.dtype).removeprefix("paddle.")
    spec = DistTensorSpec(list(tensor.shape), dtype=dtype)._placed(mesh, f"[{text}]{partial}")
    for dim, axes in enumerate(dims):
        if axes and any(
            spec.local_shape(rank)[dim] != spec.local_shape(mesh.process_ids[0])[dim]
            for rank in mesh.process_ids
        ):
            raise ShardingError(
                f"spec_of: dim {dim} of {spec} is cut unevenly, and Paddle's uneven shards are "
                "not known to be the same chunks."
            )
    return spec


def spec_of(tensor: Any) -> DistTensorSpec:
    """The spec of a DistTensor, a PyTorch DTensor, a jax.Array or a Paddle tensor."""
    if isinstance(tensor, DistTensor):
        return tensor.spec
    spec: DistTensorSpec
    if hasattr(tensor, "device_mesh") and hasattr(tensor, "placements"):
        spec = importlib.import_module("spmd.torch._placements").spec_of_dtensor(tensor)
    elif hasattr(tensor, "sharding") and type(tensor).__module__.startswith("jax"):
        spec = importlib.import_module("spmd.jax._sharding").spec_of_array(tensor)
    elif type(tensor).__module__.startswith("paddle") and hasattr(tensor, "is_dist"):
        spec = _paddle_spec(tensor)
    else:
        raise TypeError(
            "spec_of takes a DistTensor, a DTensor, a jax.Array or a Paddle tensor, "
            f"got {type(tensor).__name__}."
        )
    return spec
