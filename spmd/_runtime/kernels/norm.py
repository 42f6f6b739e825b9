"""Sharded kernels that normalise along a cut axis."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from spmd._core import LocalFactors
from spmd._runtime.arrays import Array
from spmd._runtime.call import AllReducing, Local
from spmd._runtime.kernels.registry import sharded_kernel
from spmd._runtime.kernels.statistics import moments, shifted


@sharded_kernel
def softmax(local: Local, *, axis: LocalFactors, takes_log: bool) -> AllReducing:
    lib = local.xp.lib
    x = yield from shifted(local, local.widened(local.input("x")), axis)
    total = yield local.xp.sum(lib.exp(x), axis.dims)
    return x - lib.log(total) if takes_log else lib.exp(x) / total


def _affine(local: Local, x: Array, shape: Sequence[int]) -> Array:
    if local.has_input("weight"):
        x = x * local.input("weight").reshape(shape)
    return x + local.input("bias").reshape(shape) if local.has_input("bias") else x


@sharded_kernel
def normalize(
    local: Local, *, axis: LocalFactors, centers: bool, returns: Sequence[str]
) -> AllReducing:
    """Layer norm, or RMS norm, followed by the statistics that `returns` names."""
    x = local.widened(local.input("x"))
    mean, centered, squares = yield from moments(local, x, axis, centers)
    variance = squares / axis.global_size
    default_eps = float(np.finfo(local.xp.spec_of(x)._long_dtype).eps)
    inverse_std = (variance + local.attr("eps", default_eps)) ** -0.5
    out = _affine(local, centered * inverse_std, x.shape[axis.dims[0] :])
    statistics = {"mean": mean, "variance": variance, "inverse_std": inverse_std}
    return [out, *(statistics[name] for name in returns)]


@sharded_kernel
def batch_norm(
    local: Local,
    *,
    axis: LocalFactors,
    returns: Sequence[str],
    momentum_weighs_old: bool,
    variance_is_biased: bool,
) -> AllReducing:
    """Batch norm in training, followed by the statistics that `returns` names."""
    count = axis.global_size
    mean, centered, squares = yield from moments(local, local.widened(local.input("x")), axis)
    inverse_std = (squares / count + local.attr("eps")) ** -0.5
    out = _affine(local, centered * inverse_std, mean.shape)
    statistics = {"saved_mean": mean, "saved_inverse_std": inverse_std}
    if "running_mean" in returns:
        momentum = local.attr("momentum")
        rate = 1 - momentum if momentum_weighs_old else momentum
        variance = squares / (count if variance_is_biased else count - 1 or math.nan)
        for name, new in (("running_mean", mean), ("running_var", variance)):
            old = local.input(name)
            statistics[name] = (1 - rate) * old + rate * new.reshape(old.shape)
    return [out, *(statistics[name] for name in returns)]
