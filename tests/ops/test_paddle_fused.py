"""Paddle's fused kernels, proven with NumPy kernels that take Paddle's arguments."""

import numpy as np
import pytest

import spmd

RNG = np.random.default_rng(0)


def f(*shape):
    return RNG.normal(size=shape)


def dispatch(x, logits, bias, k, capacity, use_pad):
    chosen = np.argsort(-(logits + (0 if bias is None else bias)), 1)[:, :k]
    weights = np.take_along_axis(logits, chosen, 1)
    totals = np.bincount(chosen.ravel(), minlength=logits.shape[1]).cumsum()
    starts = np.arange(len(totals)) * capacity if use_pad else np.append(0, totals[:-1])
    y = np.zeros((len(totals) * capacity if use_pad else chosen.size, x.shape[1]))
    slots, taken = np.zeros((k, len(x)), np.int32), np.zeros_like(totals)
    for (choice, token), expert in np.ndenumerate(chosen.T):
        if use_pad and taken[expert] == capacity:
            weights[token, choice] = 0
            continue
        slots[choice, token] = starts[expert] + taken[expert]
        y[slots[choice, token]] = x[token]
        taken[expert] += 1
    return y, weights, slots, totals, chosen.astype(np.int32)


def combine(x, weights, slots):
    return (x[slots] * weights[..., None]).sum(1)


def param_grad_add(x, dout, dweight, dbias, multi_precision, has_bias):
    batch = tuple(range(x.ndim - 1))
    weight = np.tensordot(x, dout, (batch, batch)) + (0 if dweight is None else dweight)
    return weight, dout.sum(batch) + (0 if dbias is None else dbias) if has_bias else np.zeros(())


def multi_label(x, label, weight, ignore_index, is_summed):
    softmax = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
    counts = label != ignore_index
    loss = -weight * counts * np.log(np.take_along_axis(softmax, label * counts, -1))
    return softmax, loss.sum(-1, keepdims=True) if is_summed else loss


def roi_align(x, boxes, boxes_num, height, width):
    """One bilinear sample at the centre of each bin."""

    def weights(low, high, bins, size):
        centres = low[:, None] + (high - low)[:, None] * (np.arange(bins) + 0.5) / bins
        return np.maximum(0, 1 - abs(centres[..., None] - np.arange(size)))

    left, top, right, bottom = boxes.T
    rows, columns = (
        weights(top, bottom, height, x.shape[2]),
        weights(left, right, width, x.shape[3]),
    )
    return np.einsum("bchw,bih,bjw->bcij", np.repeat(x, boxes_num, 0), rows, columns)


LABELS = np.array([[0, 4], [-100, 2], [3, 3]])
BOXES = np.hstack([RNG.uniform(0, 1, (3, 2)), RNG.uniform(2, 3, (3, 2))])
MULTI_LABEL = "c_softmax_with_multi_label_cross_entropy"
CASES = [
    ("moe_gate_dispatch", dispatch, [f(6, 3), f(6, 4), f(4), 2, 2, True]),
    ("moe_gate_dispatch", dispatch, [f(6, 3), f(6, 4), None, 2, 2, False]),
    ("moe_combine", combine, [f(8, 3), f(5, 2), RNG.integers(8, size=(5, 2))]),
    (
        "fused_linear_param_grad_add",
        param_grad_add,
        [f(2, 3, 4), f(2, 3, 5), f(4, 5), f(5), True, True],
    ),
    ("fused_linear_param_grad_add", param_grad_add, [f(3, 4), f(3, 5), None, None, False, False]),
    (MULTI_LABEL, multi_label, [f(3, 5), LABELS, f(3, 2), -100, True]),
    (MULTI_LABEL, multi_label, [f(3, 5), LABELS, f(3, 2), -100, False]),
    ("roi_align", roi_align, [f(2, 3, 4, 5), BOXES, np.array([1, 2]), 2, 3]),
]


@pytest.mark.parametrize(("op", "kernel", "example"), CASES, ids=[case[0] for case in CASES])
def test_every_strategy_is_right(op, kernel, example):
    report = spmd.check_rule(op, kernel, *example)

    assert report.strategies > 3, "the rule offers no cut"
    # No signature can say that only one of the outputs is partial.
    is_summed = op == MULTI_LABEL and example[-1]
    assert len(report.missed) == is_summed


def test_dispatch_keeps_the_tokens_whole():
    mesh = spmd.make_mesh(dp=2, tp=2)
    x, logits = mesh.spec("f32[8@dp, 6@tp]"), mesh.spec("f32[8@dp, 4]")

    inputs, outputs = spmd.get_spmd_rule("moe_gate_dispatch").infer_forward(x, logits, None, 2, 3)

    assert [attr.dims_mapping for attr in (inputs[0], outputs[0])] == [[-1, 1], [-1, 1]]
    with pytest.raises(spmd.ShardingError, match="at most the 4 experts"):
        spmd.infer("moe_gate_dispatch", x, logits, None, 5, 3)
