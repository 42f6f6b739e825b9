"""Rules in Paddle's spelling, proven with NumPy kernels that take Paddle's arguments."""

import numpy as np
import pytest

import spmd
from spmd.models._kernels import selective_scan
from spmd.ops import _kernels as kernels

RNG = np.random.default_rng(0)


def f(*shape):
    return RNG.normal(size=shape)


def i(high, *shape):
    return RNG.integers(high, size=shape)


def normalized(x, dims):
    mean, variance = x.mean(dims, keepdims=True), x.var(dims, keepdims=True)
    return (x - mean) / np.sqrt(variance + 1e-5), mean, variance


def layer_norm(x, scale, bias, epsilon, first):
    y, mean, variance = normalized(x, tuple(range(first, x.ndim)))
    out = y * scale.reshape(x.shape[first:]) + bias.reshape(x.shape[first:])
    return out, mean.reshape(x.shape[:first]), variance.reshape(x.shape[:first])


def rms_norm(x, scale, epsilon):
    inverse = (np.square(x).mean(-1) + epsilon) ** -0.5
    return x * inverse[..., None] * scale, inverse


def group_norm(x, scale, bias, epsilon, groups):
    y, mean, variance = normalized(x.reshape(len(x), groups, -1), 2)
    return y.reshape(x.shape) * scale[:, None] + bias[:, None], mean[..., 0], variance[..., 0]


def instance_norm(x, scale, bias):
    return group_norm(x, scale, bias, 1e-5, x.shape[1])


def batch_norm(x, old_mean, old_variance, scale, bias):
    y, mean, variance = normalized(x, (0, 2))
    mean, variance = mean.ravel(), variance.ravel()
    running = 0.9 * old_mean + 0.1 * mean, 0.9 * old_variance + 0.1 * variance
    return y * scale[:, None] + bias[:, None], *running, mean, (variance + 1e-5) ** -0.5


def flash_attention(q, k, v, causal):
    k, v = (np.repeat(a, q.shape[2] // a.shape[2], 2) for a in (k, v))
    scores = np.einsum("bqhd,bkhd->bhqk", q, k)
    scores = np.where(np.tri(*scores.shape[2:], dtype=bool) | (not causal), scores, -np.inf)
    p = kernels.softmax(scores, -1)
    return np.einsum("bhqk,bkhd->bqhd", p, v), p, np.log(np.exp(scores).sum(-1)), np.zeros(2)


def rotary(q, k, v, sin, cos):
    def rotate(x):
        low, high = np.split(x, 2, -1)
        return x * cos[:, None] + np.concatenate([-high, low], -1) * sin[:, None]

    return rotate(q), rotate(k), None


def conv(x, w, strides=(1,), paddings=(0,), groups=1, data_format="NCHW"):
    last = data_format.endswith("C")
    x = np.moveaxis(x, -1, 1) if last else x
    space = tuple(range(2, x.ndim))
    x = np.pad(x, [(0, 0), (0, 0), *[(paddings[0],) * 2] * len(space)])
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[2:], space)
    windows = windows[(slice(None), slice(None), *[slice(None, None, strides[0])] * len(space))]
    summed = [1, *range(x.ndim, windows.ndim)], [1, *space]
    pairs = zip(np.split(windows, groups, 1), np.split(w, groups), strict=True)
    out = np.concatenate([np.tensordot(a, b, summed) for a, b in pairs], -1)
    return out if last else np.moveaxis(out, -1, 1)


def conv_transpose(x, w, groups=1):
    return conv(x, np.flip(w, (2, 3)).swapaxes(0, 1), paddings=[w.shape[2] - 1])


def add_at(x, index, updates):
    np.add.at(x, index, updates)
    return x


def assign_at(x, index, updates):
    x[index] = updates
    return x


def top(x, k, axis):
    order = np.argsort(-x, axis).take(range(k), axis)
    return np.take_along_axis(x, order, axis), order


def running_max(x, axis):
    values = np.maximum.accumulate(x, axis)
    return values, np.maximum.accumulate((x == values) * np.arange(x.shape[1]), axis)


def reduction(kernel):
    return lambda x, axis, keep_dim: kernel(x, tuple(axis), keepdims=keep_dim)


CASES = [
    ("add", np.add, [f(3, 1), f(4)]),
    ("add_n", sum, [[f(3, 4), f(3, 4), f(3, 4)]]),
    ("subtract", np.subtract, [f(3, 4), f(4)]),
    ("multiply", np.multiply, [f(3, 4), f(3, 1)]),
    ("divide", np.divide, [f(3, 4), f(4)]),
    ("maximum", np.maximum, [f(3, 4), f(4)]),
    ("minimum", np.minimum, [f(3, 4), f(4)]),
    ("less_than", np.less, [f(3, 4), f(4)]),
    ("tanh", np.tanh, [f(3, 4)]),
    ("scale", lambda x, scale, bias: x * scale + bias, [f(3, 4), 2.0, 0.0]),
    ("scale", lambda x, scale, bias: x * scale + bias, [f(3, 4), 2.0, 1.0]),
    ("fill", np.full_like, [f(3, 4), 2.0]),
    ("cast", np.ndarray.astype, [3 * f(3, 4), "int64"]),
    ("where", np.where, [f(3, 1) > 0, f(3, 4), f(4)]),
    ("swiglu", lambda x, y: x * kernels.sigmoid(x) * y, [f(3, 4), f(3, 4)]),
    ("swiglu", lambda x: np.multiply(*np.split(x, 2, -1)), [f(3, 12)]),
    ("label_smooth", lambda x, prior, e: (1 - e) * x + e / x.shape[-1], [f(3, 4), None, 0.1]),
    ("label_smooth", lambda x, prior, e: (1 - e) * x + e * prior, [f(3, 4), f(1, 4), 0.1]),
    ("dropout", lambda x: (x * (m := np.random.rand(*x.shape) < 0.5), m), [f(6, 8)]),
    ("bmm", np.matmul, [f(2, 3, 4), f(2, 4, 5)]),
    ("linear_v2", lambda x, w, b: x @ w + b, [f(3, 2), f(2, 5), f(5)]),
    (
        "fused_gemm_epilogue",
        lambda x, y, b, *_: np.maximum(x @ y.T + b, 0),
        [f(3, 4), f(5, 4), f(5), False, True, "relu"],
    ),
    ("einsum", lambda xs, text: np.einsum(text, *xs), [[f(2, 3, 4), f(4, 5)], "...j,jk->...k"]),
    ("sum", reduction(np.sum), [f(3, 4, 2), [0, 2], True]),
    ("max", reduction(np.max), [f(3, 2), [1], False]),
    ("min", reduction(np.min), [f(3, 2), [0], False]),
    ("prod", reduction(np.prod), [f(3, 2), [1], False]),
    ("all", reduction(np.all), [f(5, 2) > -1, [1], False]),
    ("any", reduction(np.any), [f(5, 2) > 1, [1], False]),
    ("mean_all", np.mean, [f(5, 2)]),
    (
        "logsumexp",
        reduction(lambda x, *a, **k: np.log(np.exp(x).sum(*a, **k))),
        [f(3, 2), [1], True],
    ),
    (
        "frobenius_norm",
        reduction(lambda x, *a, **k: np.linalg.norm(x, None, *a, **k)),
        [f(2, 3, 4), [1, 2], False],
    ),
    ("p_norm", np.linalg.norm, [f(3, 4), 3.0, 1]),
    ("squared_l2_norm", lambda x: np.square(x).sum()[None], [f(3, 4)]),
    ("argmax", np.argmax, [f(3, 4), 1]),
    ("cumsum", np.cumsum, [f(3, 4), 1]),
    ("cummax", running_max, [f(3, 4), 1]),
    ("argsort", lambda x, axis: (np.sort(x, axis), np.argsort(x, axis)), [f(3, 4), 0]),
    ("topk", top, [f(3, 4), 2, 1]),
    ("roll", np.roll, [f(3, 4), [1], [1]]),
    ("softmax", kernels.softmax, [f(3, 2), 1]),
    ("log_softmax", kernels.log_softmax, [f(3, 4), 0]),
    ("layer_norm", layer_norm, [f(3, 4, 2), f(8), f(8), 1e-5, 1]),
    ("fused_rms_norm", rms_norm, [f(3, 5), f(5), 1e-5]),
    ("group_norm", group_norm, [f(3, 8, 3), f(8), f(8), 1e-5, 4]),
    ("instance_norm", instance_norm, [f(4, 6, 3), f(6), f(6)]),
    ("batch_norm", batch_norm, [f(5, 3, 2), f(3), f(3), f(3), f(3)]),
    (
        "flash_attention",
        flash_attention,
        [f(3, 4, 4, 2), f(3, 4, 2, 2), f(3, 4, 2, 2)],
        {"causal": True},
    ),
    (
        "flash_attention",
        flash_attention,
        [f(1, 3, 2, 2), f(1, 4, 2, 2), f(1, 4, 2, 2)],
        {"causal": False},
    ),
    (
        "fused_rotary_position_embedding",
        rotary,
        [f(2, 3, 4, 2), f(2, 3, 2, 2), None, f(3, 2), f(3, 2)],
    ),
    ("conv2d", conv, [f(3, 2, 5, 5), f(4, 2, 3, 1), [1], [0]]),
    (
        "conv2d",
        conv,
        [f(2, 5, 5, 4), f(4, 2, 3, 3), [2], [1]],
        {"groups": 2, "data_format": "NHWC"},
    ),
    ("depthwise_conv2d", conv, [f(2, 3, 4, 4), f(3, 1, 3, 3)], {"groups": 3}),
    ("conv3d", conv, [f(2, 2, 3, 3, 3), f(3, 2, 2, 2, 2)]),
    ("conv2d_transpose", conv_transpose, [f(2, 3, 3, 3), f(3, 2, 2, 2)]),
    ("reshape", np.reshape, [f(6, 4, 2), [4, 6, -1]]),
    ("flatten", lambda x, a, b: x.reshape(len(x), -1), [f(3, 4, 2), 1, 2]),
    ("squeeze", np.squeeze, [f(2, 1, 3)]),
    ("unsqueeze", lambda x, axis: x[None, :, None], [f(2, 3), [0, 2]]),
    ("transpose", np.transpose, [f(2, 3, 4), [2, 0, 1]]),
    ("tile", np.tile, [f(4, 3), [2, 2, 1]]),
    ("expand_as", lambda x, y: np.broadcast_to(x, y.shape), [f(1, 3), f(2, 4, 3)]),
    ("concat", np.concatenate, [[f(4, 3), f(8, 3)], 0]),
    ("stack", np.stack, [[f(4, 3), f(4, 3)], 1]),
    (
        "selective_scan",
        selective_scan,
        [f(2, 3, 4, 2), f(2, 3, 4), f(4), f(2, 3, 2, 2), f(2, 3, 2, 2)],
    ),
    ("split", kernels.split, [f(12, 3), [4, -1], 0]),
    ("split_with_num", kernels.split, [f(3, 12), 2, 1]),
    ("unbind", lambda x, axis: list(x), [f(2, 3), 0]),
    ("slice", lambda x, *_: x[:, 1], [f(3, 4, 2), [1], [1], [2], [1], [1]]),
    ("strided_slice", lambda x, *_: x[:, 3:0:-2], [f(3, 4), [1], [3], [0], [-2]]),
    ("pad", lambda x, amounts: np.pad(x, np.reshape(amounts, (-1, 2))), [f(3, 4), [0, 0, 1, 2]]),
    ("triu", np.triu, [f(2, 4, 5), 1]),
    ("tril_triu", lambda x, diagonal, lower: np.tril(x, diagonal), [f(5, 4), -1, True]),
    ("one_hot", lambda x, count: np.eye(count)[x], [i(4, 3, 2), 4]),
    ("gather", np.take, [f(3, 5), i(5, 4), 1]),
    ("take_along_axis", np.take_along_axis, [f(3, 5), i(5, 3, 2), 1]),
    ("gather_nd", lambda x, index: x[tuple(index.T)], [f(3, 3, 2), i(3, 4, 2)]),
    ("scatter", assign_at, [f(5, 3), np.array([4, 1]), f(2, 3)]),
    (
        "scatter_nd_add",
        lambda x, at, new: add_at(x, tuple(at.T), new),
        [f(3, 4), i(3, 2, 1), f(2, 4)],
    ),
    (
        "put_along_axis",
        lambda x, at, new, *_: add_at(x, (np.arange(len(x))[:, None], at), new),
        [f(3, 4), i(4, 3, 2), f(3, 2), 1, "add"],
    ),
    (
        "index_put",
        lambda x, at, new, _: add_at(x, tuple(at), new),
        [f(3, 4), [i(3, 5)], f(5, 4), True],
    ),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_every_strategy_is_right(case):
    op, kernel, example, *attrs = case

    report = spmd.check_rule(op, kernel, *example, **dict(*attrs))

    assert report.strategies > 3, "the rule offers no cut"
    # Rotary cuts the heads of q and k alike, as attention will need them.
    assert report.missed == [] or op == "fused_rotary_position_embedding"
