"""Sharded kernels for linear algebra."""

from __future__ import annotations

from spmd._runtime.arrays import Array
from spmd._runtime.call import Local
from spmd._runtime.kernels.registry import sharded_kernel


@sharded_kernel
def solve_for_matrices(local: Local) -> Array:
    """B has one dim fewer than A, so a shard of it could pass for a batch of vectors."""
    return local.placed([local.input("A"), local.input("B")[None]]).run()
