"""Sharded kernels for convolutions."""

from __future__ import annotations

from spmd._core import LocalFactors
from spmd._runtime.arrays import Array
from spmd._runtime.call import Local
from spmd._runtime.kernels.registry import sharded_kernel


@sharded_kernel
def convolution(local: Local, *, in_channels: LocalFactors) -> Array:
    """A rank with no input channels still has its part of the bias to give."""
    if in_channels.size:
        return local.placed().run()
    *operands, bias = local.inputs
    dtype = local.op.inputs[0]._long_dtype
    zeros = [local.xp.full([size or 1 for size in array.shape], 0, dtype) for array in operands]
    return local.placed([*zeros, bias]).run()
