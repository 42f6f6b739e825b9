"""NumPy kernels for the ops that only the built-in models use."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import ndarray


def topk(x: ndarray, k: int) -> tuple[ndarray, ndarray]:
    indices = np.argsort(-x, kind="stable")[..., :k]
    return np.take_along_axis(x, indices, -1), indices


def argsort(x: ndarray, stable: bool) -> ndarray:
    return np.argsort(x, kind="stable" if stable else None)


def softplus(x: ndarray) -> Any:
    return np.logaddexp(x, 0)


def depthwise(x: ndarray, weight: ndarray, bias: ndarray, padding: list[int], groups: int) -> Any:
    padded = np.pad(x, [(0, 0), (0, 0), (padding[0], padding[0])])
    windows = np.lib.stride_tricks.sliding_window_view(padded, weight.shape[-1], -1)
    return np.einsum("bctw,cw->bct", windows, weight[:, 0]) + bias[:, None]


def selective_scan(x: ndarray, dt: ndarray, a: ndarray, b: ndarray, c: ndarray) -> ndarray:
    b, c = (np.repeat(m, x.shape[2] // m.shape[2], 2)[:, :, :, None] for m in (b, c))
    decay, added = np.exp(dt * a)[..., None, None], (x * dt[..., None])[..., None] * b
    state, out = np.zeros_like(added[:, 0]), np.empty_like(x)
    for step in range(x.shape[1]):
        state = state * decay[:, step] + added[:, step]
        out[:, step] = (state * c[:, step]).sum(-1)
    return out


def pad_end(x: ndarray, pad: list[int], value: int) -> ndarray:
    return np.pad(x, [(0, 0), (pad[0], pad[1])], constant_values=value)
