from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from spmd import nn, ops
from spmd.models._loss import next_token_loss

MEGATRON_PINS: dict[str, tuple[str | None, ...]] = {
    "input_ids": ("dp", None),
    "*.wte.weight": ("tp", None),
    "*.attn.c_proj.weight": ("tp", None),
    "*.mlp.c_proj.weight": ("tp", None),
}


@dataclass(frozen=True)
class Config:
    vocabulary: int = 50257
    positions: int = 1024
    width: int = 768
    heads: int = 12
    layers: int = 12


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        self.heads = config.heads
        self.c_attn = nn.Linear(config.width, 3 * config.width, transpose_weight=False)
        self.c_proj = nn.Linear(config.width, config.width, transpose_weight=False)

    def forward(self, x: Any) -> Any:
        q, k, v = (
            part.reshape(*x.shape[:2], self.heads, -1).transpose(0, 2, 1, 3)
            for part in ops.split(self.c_attn(x), 3, axis=-1)
        )
        mixed = ops.attention(q, k, v, is_causal=True)
        return self.c_proj(mixed.transpose(0, 2, 1, 3).reshape(x.shape))


class MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        self.c_fc = nn.Linear(config.width, 4 * config.width, transpose_weight=False)
        self.c_proj = nn.Linear(4 * config.width, config.width, transpose_weight=False)

    def forward(self, x: Any) -> Any:
        return self.c_proj(ops.gelu(self.c_fc(x), approximate=True))


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        self.ln_1, self.attn = nn.LayerNorm(config.width), Attention(config)
        self.ln_2, self.mlp = nn.LayerNorm(config.width), MLP(config)

    def forward(self, x: Any) -> Any:
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class Transformer(nn.Module):
    def __init__(self, config: Config) -> None:
        self.wte = nn.Embedding(config.vocabulary, config.width)
        self.wpe = nn.Embedding(config.positions, config.width)
        self.h = [Block(config) for _ in range(config.layers)]
        self.ln_f = nn.LayerNorm(config.width)

    def forward(self, input_ids: Any) -> Any:
        x = self.wte(input_ids) + self.wpe(np.arange(input_ids.shape[1]))
        for block in self.h:
            x = block(x)
        return self.ln_f(x)


class GPT2(nn.Module):
    def __init__(self, config: Config) -> None:
        self.transformer = Transformer(config)
        self.lm_head = nn.Linear(config.width, config.vocabulary, bias=False)
        self.lm_head.weight = self.transformer.wte.weight

    def forward(self, input_ids: Any, labels: Any) -> dict[str, Any]:
        logits = self.lm_head(self.transformer(input_ids))
        return {"loss": next_token_loss(logits, labels), "logits": logits}
