"""Sharded kernels for ops that change only a shape."""

from __future__ import annotations

from spmd._runtime.arrays import Array
from spmd._runtime.call import Local
from spmd._runtime.kernels.registry import sharded_kernel


@sharded_kernel
def reshape(local: Local) -> Array:
    """Returns x as it is, since every kernel's result is given the output's shape."""
    return local.input("x")
