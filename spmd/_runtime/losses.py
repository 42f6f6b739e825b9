"""Sharded kernels for losses."""

from __future__ import annotations

import numpy as np

from spmd._runtime.arrays import Array
from spmd._runtime.call import Local, Steps
from spmd._runtime.statistics import shifted

# The rule's `Scores` and `Reduction`.
LOGITS, LOG_PROBABILITIES, PROBABILITIES = range(3)
NO_REDUCTION, MEAN, TOTAL = range(3)


def mean_loss(local: Local) -> Array:
    return local.placed(reduction=TOTAL).run() / local.shard.global_size("d")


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


def _mean_over_cut_batch(local: Local) -> Steps:
    counts = local.widened(local.input("label") != local.attr("ignore_index"))
    return local.placed(reduction=TOTAL).run() / (yield counts.sum())


def cross_entropy(local: Local, scores: int, is_soft: int, reduction: int) -> Steps:
    """With t the weight that a sample gives each class, its loss is sum(t * (logsumexp - x))."""
    xp, lib = local.xp, local.xp.lib
    axes = local.shard._dims("classes")
    axis, is_cut = axes[0], local.shard.is_cut("classes")
    is_weighted, smoothing = local.has_input("weight"), local.attr("label_smoothing", 0.0)
    # The usual case keeps no tensor of the logits' size but their exponentials.
    is_one_hot = not (is_soft or is_weighted or smoothing or scores == PROBABILITIES)
    if is_one_hot and not is_cut:
        return (yield from _mean_over_cut_batch(local))
    x = local.widened(local.input("x"))
    weight = 1.0
    if is_weighted:
        weight = local.input("weight").reshape([x.shape[axis]] + [1] * (x.ndim - axis - 1))

    counts: Array
    label, counts = (local.input("label"), 1.0) if is_soft else _chosen(local, x, axis)
    if not is_one_hot:
        label = local.widened(label)
        even = counts * smoothing / local.shard.global_size("classes")
        target = weight * (label * (1 - smoothing) + even)

    if scores == LOGITS and is_cut:
        x, _ = yield from shifted(local, x, axes)
    elif scores == LOGITS:
        x = x - xp.max(x, axes)
    elif scores == PROBABILITIES:
        x = lib.log(lib.where(target != 0, x, 1.0))

    if is_one_hot:
        terms = {"score": xp.sum(lib.where(label, x, 0.0), axes)}
    else:
        terms = {"score": xp.sum(target * lib.where(target != 0, x, 0.0), axes)}
    if scores == LOGITS:
        terms["exp"] = xp.sum(lib.exp(x), axes)
    if is_soft or is_weighted:
        terms["target"] = xp.sum(target, axes)
    if is_weighted and not is_soft:
        terms["counts"] = xp.sum(weight * label, axes)
    stacked = lib.stack(list(terms.values()))
    sums = dict(zip(terms, (yield stacked) if is_cut else stacked, strict=True))

    loss = -sums["score"]
    if scores == LOGITS:
        loss = loss + sums.get("target", counts) * lib.log(sums["exp"])
    if len(local.output_shapes) == 2:  # Paddle's form also returns the softmax.
        return lib.exp(x) / sums["exp"] if scores == LOGITS else None, loss
    if reduction != MEAN:
        return loss.sum() if reduction == TOTAL else loss
    if is_soft:
        return loss.sum() / local.shard.global_size("batch")
    count = (sums["counts"] if is_weighted else counts).sum()
    return loss.sum() / ((yield count) if local.shard.is_cut("batch") else count)
