"""Sharded kernels for ops that make a tensor from attrs."""

from __future__ import annotations

from spmd._runtime.arrays import Array
from spmd._runtime.call import Local
from spmd._runtime.kernels.registry import sharded_kernel
from spmd._runtime.shards import Extent


@sharded_kernel
def keep_own(local: Local) -> Array:
    """Makes the whole tensor, and keeps this rank's shard."""
    return Extent(local.op.outputs[0], local.rank).take_from(local.placed().run())
