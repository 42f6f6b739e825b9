"""Sharded kernels for ops that take a dim apart."""

from __future__ import annotations

import itertools

from spmd._runtime.arrays import Array
from spmd._runtime.call import Local
from spmd._runtime.kernels.registry import sharded_kernel


@sharded_kernel
def split(local: Local, *, dim: int) -> list[Array]:
    """Splits x into pieces as long as this rank's outputs."""
    ends = itertools.accumulate(shape[dim] for shape in local.output_shapes)
    x, before = local.input("x"), (slice(None),) * dim
    return [x[(*before, slice(start, end))] for start, end in itertools.pairwise([0, *ends])]
