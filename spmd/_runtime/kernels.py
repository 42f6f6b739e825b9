"""The sharded kernels that rules name, for cuts that an op's own kernel cannot run.

Each takes a `Local` and the rule's options. Its results need only have the right elements: the
caller gives them the outputs' shapes and dtypes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from spmd._core import ShardingError
from spmd._runtime import losses, statistics
from spmd._runtime.arrays import Array
from spmd._runtime.call import Local
from spmd._runtime.shards import Extent


class UserKernels(NamedTuple):
    """What `register_rule` was given."""

    whole: Callable[..., Any] | None = None
    sharded: Callable[..., Any] | None = None


USER_KERNELS: dict[str, UserKernels] = {}  # By op name.


def lookup(local: Local, ids_input: int, first_dim: int, wraps: int) -> Array:
    """Looks up the ids whose rows this rank holds, and gives zero for the rest."""
    lib, shard = local.xp.lib, local.shard
    ids, rows = local.xp.convert(local.inputs[ids_input], "int64"), shard.global_size("rows")
    if ((ids < (-rows if wraps else 0)) | (ids >= rows)).any():
        raise IndexError(f"{local.op._name}: an index is out of range for {rows} rows")
    ids = lib.where(ids < 0, ids + rows, ids) - shard.offset("rows")
    is_held = (ids >= 0) & (ids < shard.size("rows"))
    inputs = list(local.inputs)
    if local.attr("scale_grad_by_freq"):  # A stand-in for the others would count as a use.
        inputs[ids_input] = ids[is_held]
        out = local.xp.full(local.output_shapes[0], 0, local.op.outputs[0]._long_dtype)
        out[is_held] = local.placed(inputs).run()
        return out
    inputs[ids_input] = lib.where(is_held, ids, 0)
    found = local.placed(inputs).run()
    trailing = [1] * (found.ndim - first_dim - ids.ndim)
    return lib.where(is_held.reshape([*ids.shape, *trailing]), found, lib.zeros_like(found))


def causal_attention(local: Local) -> Array:
    """A rank's queries start partway down the causal mask."""
    queries = np.arange(local.shard.size("queries")) + local.shard.offset("queries")
    sees = local.xp.convert(queries[:, None] >= np.arange(local.input("key").shape[-2]), "bool")
    given = local.input("attn_mask")
    if given is None:
        return local.placed(is_causal=False, attn_mask=sees).run()
    is_bool = local.xp.spec_of(given).dtype == "bool"
    mask = given & sees if is_bool else local.xp.lib.where(sees, given, -np.inf)
    return local.placed([*local.inputs[:-1], mask], is_causal=False).run()


def convolution(local: Local) -> Array:
    """A rank with no input channels still has its part of the bias to give."""
    if local.shard.size("in_channels"):
        return local.placed().run()
    *filtered, bias = local.inputs
    dtype = local.op.inputs[0]._long_dtype
    zeros = [local.xp.full([size or 1 for size in a.shape], 0, dtype) for a in filtered]
    return local.placed([*zeros, bias]).run()


def grouped_matmul(local: Local) -> Array:
    x, matrices = local.input("x"), local.input("y")
    if not local.has_input("offs"):
        return x @ matrices
    out = local.xp.full(local.output_shapes[0], 0, local.op.outputs[0]._long_dtype)
    bounds = np.array([0, *local.input("offs").tolist()]) - local.shard.offset("m")
    bounds = bounds.clip(0, len(x))[local.shard.offset("experts") :].tolist()
    for matrix, start, end in zip(matrices, bounds, bounds[1:], strict=False):
        out[start:end] = x[start:end] @ matrix
    return out


def split(local: Local, dim: int) -> list[Array]:
    ends = list(itertools.accumulate(shape[dim] for shape in local.output_shapes))
    before = (slice(None),) * dim
    return [local.input("x")[(*before, slice(a, b))] for a, b in itertools.pairwise([0, *ends])]


def reshape(local: Local) -> Array:
    return local.input("x")


def keep_own(local: Local) -> Array:
    return Extent(local.op.outputs[0], local.rank).take_from(local.placed().run())


def custom(local: Local) -> Any:
    call = local.placed()
    if sharded := USER_KERNELS.get(local.op._name, UserKernels()).sharded:
        return sharded(local.shard, *call.args, **call.kwargs)
    if local.op.local_attrs(local.rank):  # The rule tells the op's own kernel what it needs.
        return call.run()
    raise ShardingError(
        f"{local.op._name} is cut along a stat or lookup factor, which its own kernel cannot "
        "run. Give register_rule a sharded_kernel, or make the factor whole."
    )


KERNELS: dict[str, Callable[..., Any]] = {
    kernel.__name__: kernel
    for kernel in (
        causal_attention,
        convolution,
        custom,
        grouped_matmul,
        keep_own,
        lookup,
        reshape,
        split,
        losses.cross_entropy,
        losses.mean_loss,
        statistics.batch_norm,
        statistics.logsumexp,
        statistics.mean,
        statistics.normalize,
        statistics.softmax,
        statistics.variance,
        statistics.vector_norm,
    )
}
