"""Sharded kernels for losses."""

from __future__ import annotations

import math

import numpy as np

from spmd._runtime.arrays import Array
from spmd._runtime.call import AllReducing, Local
from spmd._runtime.statistics import shifted

# The rule's `Scores` and `Reduction`.
LOGITS, LOG_PROBABILITIES, PROBABILITIES = range(3)
NO_REDUCTION, MEAN, TOTAL = range(3)


def mean_loss(local: Local) -> Array:
    """The shard's mean, weighed by its share of the elements. Its sum could overflow f16."""
    own = math.prod(np.broadcast_shapes(*(tuple(x.shape) for x in local.inputs)))
    count = local.shard.global_size("d")
    return local.widened(local.placed().run()) * (own / count if count else 1.0)


def _chosen(local: Local, x: Array, axis: int) -> tuple[Array, Array]:
    """Where each hard label is among this rank's classes, and whether it counts."""
    label = local.input("label").reshape([*x.shape[:axis], 1, *x.shape[axis + 1 :]])
    counts = label != local.attr("ignore_index")
    classes = local.shard.global_size("classes")
    if (counts & ((label < 0) | (label >= classes))).any():
        raise IndexError(f"{local.op._name}: a label is outside the {classes} classes")
    own = local.xp.convert(np.arange(x.shape[axis]) + local.shard.offset("classes"), "int64")
    chosen = label == own.reshape([x.shape[axis]] + [1] * (x.ndim - axis - 1))
    return chosen & counts, local.widened(counts)


def _mean_over_cut_batch(local: Local, is_soft: int) -> AllReducing:
    """The op's own kernel gives each sample's loss. Their sum could overflow f16."""
    total = local.widened(local.placed(reduction=NO_REDUCTION).run()).sum()
    if is_soft:  # A mean over no classes is NaN.
        has_classes = local.shard.global_size("classes") > 0
        return total / (local.shard.global_size("batch") if has_classes else 0)
    label = local.xp.convert(local.input("label"), "int64")
    counts = label != local.attr("ignore_index")
    if local.has_input("weight"):
        counts = counts * local.input("weight")[local.xp.lib.where(counts, label, 0)]
    return total / (yield local.widened(counts).sum())


def cross_entropy(local: Local, scores: int, is_soft: int, reduction: int) -> AllReducing:
    """With t the weight that a sample gives each class, its loss is sum(t * (logsumexp - x))."""
    if not local.shard.is_cut("classes"):
        return (yield from _mean_over_cut_batch(local, is_soft))
    xp, lib = local.xp, local.xp.lib
    axes = local.shard._dims("classes")
    axis = axes[0]
    is_weighted, smoothing = local.has_input("weight"), local.attr("label_smoothing", 0.0)
    # The usual case keeps no tensor of the logits' size but their exponentials.
    is_one_hot = not (is_soft or is_weighted or smoothing or scores == PROBABILITIES)
    x = local.widened(local.input("x"))
    weight = 1.0
    if is_weighted:
        weight = local.input("weight").reshape([x.shape[axis]] + [1] * (x.ndim - axis - 1))

    counts: Array
    label, counts = (local.input("label"), 1.0) if is_soft else _chosen(local, x, axis)
    if not is_one_hot:
        even = counts * smoothing / local.shard.global_size("classes")
        target = weight * (local.widened(label) * (1 - smoothing) + even)

    if scores == LOGITS:
        x = yield from shifted(local, x, axes)
    elif scores == PROBABILITIES:
        x = lib.log(lib.where(target != 0, x, 1.0))

    # A class that is left out may score -inf. PyTorch leaves out none for a soft label of 0.
    scored = x
    if not is_soft:
        scored = lib.where(counts != 0 if smoothing else label, x, 0.0)
    elif lib is np:
        scored = lib.where(target != 0, x, 0.0)
    terms = {"score": xp.sum(scored if is_one_hot else target * scored, axes)}
    if scores == LOGITS:
        terms["exp"] = xp.sum(lib.exp(x), axes)
    if is_soft or is_weighted:
        terms["target"] = xp.sum(target, axes)
    if is_weighted and not is_soft:
        terms["counts"] = xp.sum(weight * label, axes)
    sums = dict(zip(terms, (yield lib.stack(list(terms.values()))), strict=True))

    loss = -sums["score"]
    if scores == LOGITS:
        loss = loss + sums.get("target", counts) * lib.log(sums["exp"])
    if not is_soft:
        loss = lib.where(counts != 0, loss, 0.0)  # An ignored sample's logits may be anything.
    if len(local.output_shapes) == 2:  # Paddle's form also returns the softmax.
        return lib.exp(x) / sums["exp"] if scores == LOGITS else None, loss
    if reduction != MEAN:
        return loss.sum() if reduction == TOTAL else loss
    if is_soft:
        return loss.sum() / local.shard.global_size("batch")
    count = (sums["counts"] if is_weighted else counts).sum()
    if local.shard.is_cut("batch"):
        count = yield xp.copy(count)  # A copy has no graph, which stacking may have given it.
    return loss.sum() / count
