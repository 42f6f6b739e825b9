"""Sharded kernels for grouped matmuls."""

from __future__ import annotations

import numpy as np

from spmd._core import LocalFactors
from spmd._runtime.arrays import Array
from spmd._runtime.call import Local
from spmd._runtime.kernels.registry import sharded_kernel


@sharded_kernel
def batched_matmul(local: Local) -> Array:
    return local.input("x") @ local.input("y")


@sharded_kernel
def grouped_matmul(local: Local, *, experts: LocalFactors, rows: LocalFactors) -> Array:
    """Fills the rows of this rank's experts, and leaves the rest zero."""
    x, matrices = local.input("x"), local.input("y")
    out = local.xp.full(local.output_shapes[0], 0, local.op.outputs[0]._long_dtype)
    # Expert e has this rank's rows from bounds[e] to bounds[e + 1].
    bounds = (np.array([0, *local.input("offs").tolist()]) - rows.offset).clip(0, len(x))
    own = bounds[experts.offset :].tolist()
    for matrix, start, end in zip(matrices, own, own[1:], strict=False):
        out[start:end] = x[start:end] @ matrix
    return out
