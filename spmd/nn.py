"""A few layers over `spmd.ops`. Their settings are plain attributes, read at each call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from spmd import ops
from spmd._modes.module import Module, Parameter

__all__ = ["Embedding", "LayerNorm", "Linear", "Module", "Parameter", "RMSNorm", "Sequential"]


class Linear(Module):
    """The weight is [out, in], or, with `transpose_weight=False`, [in, out] as in GPT-2."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        dtype: Any = "f32",
        transpose_weight: bool = True,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.transpose_weight = transpose_weight
        shape = [out_features, in_features] if transpose_weight else [in_features, out_features]
        self.weight: Any = Parameter(shape, dtype)
        self.bias: Any = Parameter([out_features], dtype) if bias else None

    def forward(self, x: Any) -> Any:
        return ops.linear(x, self.weight, self.bias, self.transpose_weight)


class Embedding(Module):
    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int = -1, dtype: Any = "f32"
    ) -> None:
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = padding_idx
        self.weight: Any = Parameter([num_embeddings, embedding_dim], dtype)

    def forward(self, ids: Any) -> Any:
        return ops.embedding(ids, self.weight, self.padding_idx)


class LayerNorm(Module):
    def __init__(self, size: int, eps: float = 1e-5, dtype: Any = "f32") -> None:
        self.eps = eps
        self.weight: Any = Parameter([size], dtype)
        self.bias: Any = Parameter([size], dtype)

    def forward(self, x: Any) -> Any:
        return ops.layer_norm(x, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    def __init__(self, size: int, eps: float = 1e-6, dtype: Any = "f32") -> None:
        self.eps = eps
        self.weight: Any = Parameter([size], dtype)

    def forward(self, x: Any) -> Any:
        return ops.rms_norm(x, self.weight, self.eps)


class Sequential(Module):
    """Applies layers or functions in turn. They are named `layers.0`, `layers.1`, ..."""

    def __init__(self, *layers: Callable[[Any], Any]) -> None:
        self.layers = list(layers)

    def forward(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x
