"""Sharded kernels that reduce or normalise along a cut axis, named "axis" in their rules."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from spmd._runtime.arrays import Array
from spmd._runtime.call import AllReducing, Local


def shifted(local: Local, x: Array, dims: tuple[int, ...]) -> AllReducing:
    """x less its maximum over all ranks, so that exp cannot overflow."""
    return x - (yield local.xp.max(x, dims))


def _power(local: Local, x: Array, exponent: float) -> Array:
    """x ** exponent, for x >= 0. At 0, where the slope may be infinite, the gradient is 0."""
    if exponent >= 1:
        return x**exponent
    where, is_zero = local.xp.lib.where, x == 0
    return where(is_zero, 0.0 if exponent > 0 else math.inf, where(is_zero, 1.0, x) ** exponent)


def _moments(local: Local, x: Array, centers: bool = True) -> AllReducing:
    """The mean, x less the mean, and the sum of its squares. Two passes lose no precision."""
    dims, count = local.shard._dims("axis"), local.shard.global_size("axis")
    mean = (yield local.xp.sum(x, dims)) / count if centers else 0.0
    centered = x - mean
    return mean, centered, (yield local.xp.sum(centered * centered, dims))


def mean(local: Local) -> Array:
    total = local.xp.sum(local.widened(local.input("x")), local.shard._dims("axis"))
    return total / local.shard.global_size("axis")


def variance(local: Local, takes_root: int, gives_mean: int) -> AllReducing:
    average, _, squares = yield from _moments(local, local.widened(local.input("x")))
    correction = local.attr("correction", int(local.attr("unbiased", True)))
    count = local.shard.global_size("axis")
    result = squares / (max(0, count - correction) if count else 0)
    result = _power(local, result, 0.5) if takes_root else result
    return (result, average) if gives_mean else result


def vector_norm(local: Local) -> AllReducing:
    order = local.attr("ord", 2)
    powers = _power(local, local.widened(abs(local.input("x"))), order)
    return _power(local, (yield local.xp.sum(powers, local.shard._dims("axis"))), 1 / order)


def logsumexp(local: Local) -> AllReducing:
    lib, dims = local.xp.lib, local.shard._dims("axis")
    x = local.widened(local.input("x"))
    peak = yield local.xp.max(x, dims)
    # An infinite peak is the result, though it cannot be subtracted from itself.
    x = lib.where(lib.isinf(peak) & (x == peak), 0.0, x - peak)
    return lib.log((yield local.xp.sum(lib.exp(x), dims))) + peak


def softmax(local: Local, takes_log: int) -> AllReducing:
    lib, dims = local.xp.lib, local.shard._dims("axis")
    x = yield from shifted(local, local.widened(local.input("x")), dims)
    total = yield local.xp.sum(lib.exp(x), dims)
    return x - lib.log(total) if takes_log else lib.exp(x) / total


def _affine(local: Local, x: Array, shape: Any) -> Array:
    if local.has_input("weight"):
        x = x * local.input("weight").reshape(shape)
    return x + local.input("bias").reshape(shape) if local.has_input("bias") else x


def normalize(local: Local, centers: int, extras: int) -> AllReducing:
    """Layer norm or RMS norm. `extras` is the rule's `Extras`."""
    x = local.widened(local.input("x"))
    average, centered, squares = yield from _moments(local, x, bool(centers))
    spread = squares / local.shard.global_size("axis")
    least = np.finfo(local.xp.spec_of(x)._long_dtype).eps
    inverse_std = (spread + local.attr("eps", float(least))) ** -0.5
    out = _affine(local, centered * inverse_std, x.shape[local.shard._dims("axis")[0] :])
    return (out, *[(), (average, inverse_std), (average, spread), (inverse_std,)][extras])


def batch_norm(local: Local, extras: int) -> AllReducing:
    """Batch norm in training. `extras` is the rule's `BatchExtras`."""
    count = local.shard.global_size("axis")
    average, centered, squares = yield from _moments(local, local.widened(local.input("x")))
    inverse_std = (squares / count + local.attr("eps")) ** -0.5
    out = _affine(local, centered * inverse_std, average.shape)
    saved = (average, inverse_std)
    if extras < 2:
        return (out, *saved) if extras else out

    # Paddle's momentum weighs the old value and its variance is biased; PyTorch's are not.
    is_paddle = extras == 3
    rate = 1 - local.attr("momentum") if is_paddle else local.attr("momentum")
    spread = squares / (count if is_paddle else count - 1 or math.nan)
    running = [
        (1 - rate) * local.input(name) + rate * new.reshape(local.input(name).shape)
        for name, new in (("running_mean", average), ("running_var", spread))
    ]
    return (out, *running, *saved) if is_paddle else (out, *saved, *running)
