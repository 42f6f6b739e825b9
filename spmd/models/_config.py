"""A hybrid model's settings, and each layer's. Fields have Hugging Face's names."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from spmd._core import DistTensorSpec, ShardingError
from spmd._text.names import unknown
from spmd._text.units import check_size

MOST_LAYERS = 4096


@dataclass(slots=True)
class _Settings:
    def __post_init__(self) -> None:
        for setting in dataclasses.fields(self):
            name, value = f"{type(self).__name__}.{setting.name}", getattr(self, setting.name)
            kind = {"bool": bool, "str": str, "dict[str, Any]": Mapping}.get(str(setting.type))
            if kind and not isinstance(value, kind):
                raise TypeError(f"{name} must be a {kind.__name__}, got {type(value).__name__}.")
            if setting.type == "int" or (setting.type == "int | None" and value is not None):
                check_size(name, value)
            if str(setting.type).startswith("float") and value is not None:
                if not isinstance(value, numbers.Real):
                    raise TypeError(f"{name} must be a number, got {type(value).__name__}.")
                if not 0 < float(value) < 1e12:
                    raise ShardingError(f"{name} must be positive and finite, got {value}.")
        for part, whole in (
            ("num_key_value_heads", "num_attention_heads"),
            ("n_groups", "mamba_num_heads"),
        ):
            if (getattr(self, whole, None) or 0) % (getattr(self, part, None) or 1):
                raise ShardingError(
                    f"{whole}, {getattr(self, whole)}, must be a multiple of {part}, "
                    f"{getattr(self, part)}."
                )
        if getattr(self, "num_experts_per_tok", 0) > getattr(self, "num_local_experts", 0):
            raise ShardingError("num_experts_per_tok must not exceed num_local_experts.")
        if getattr(self, "hidden_act", "silu") not in ("silu", "relu2"):
            raise unknown("hidden_act", self.hidden_act, ("silu", "relu2"))  # type: ignore[attr-defined]


@dataclass(slots=True, kw_only=True)
class LayerConfig(_Settings):
    """`pins` go by names or globs within the layer's mixer, such as "up_proj.weight"."""

    pins: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True, kw_only=True)
class AttentionConfig(LayerConfig):
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int


@dataclass(slots=True, kw_only=True)
class MLPConfig(LayerConfig):
    intermediate_size: int
    hidden_act: str


@dataclass(slots=True, kw_only=True)
class ExpertsConfig(LayerConfig):
    intermediate_size: int
    hidden_act: str
    num_local_experts: int
    num_experts_per_tok: int
    capacity_factor: float


@dataclass(slots=True, kw_only=True)
class MambaConfig(LayerConfig):
    mamba_num_heads: int
    mamba_head_dim: int
    ssm_state_size: int
    n_groups: int
    conv_kernel: int


_KINDS = {"M": MambaConfig, "*": AttentionConfig, "-": MLPConfig, "E": ExpertsConfig}


@dataclass(slots=True, kw_only=True)
class Config(_Settings):
    """The base from which each layer's config is derived.

    `hidden_act` is "silu", which is gated, or "relu2", which is not. With `rope_theta=None`,
    attention has no rotary embedding. `block="*-"` names each such pair as one of Llama's layers.
    """

    vocab_size: int = 32000
    hidden_size: int = 1024
    intermediate_size: int = 4096
    hidden_act: str = "silu"
    num_attention_heads: int = 16
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    rope_theta: float | None = 500000.0
    num_local_experts: int = 8
    num_experts_per_tok: int = 2
    capacity_factor: float = 1.0
    mamba_num_heads: int = 32
    mamba_head_dim: int = 64
    ssm_state_size: int = 128
    n_groups: int = 8
    conv_kernel: int = 4
    rms_norm_eps: float = 1e-5
    tie_word_embeddings: bool = False
    dtype: str = "bf16"
    block: str = ""

    def __post_init__(self) -> None:
        _Settings.__post_init__(self)
        if DistTensorSpec([], dtype=self.dtype).dtype not in ("bf16", "f16", "f32", "f64"):
            raise ShardingError(f'a model\'s dtype is bf16, f16, f32 or f64, got "{self.dtype}".')
        if self.block not in ("", "*-", "*E", "M-", "ME"):
            raise ShardingError(
                f'a block is "*" or "M" followed by "-" or "E", got "{self.block}".'
            )

    def layers(self, pattern: str) -> list[LayerConfig]:
        """A new config for each symbol, to change and pass to `hybrid` in place of the pattern."""
        if not isinstance(pattern, str):
            raise TypeError(
                f'a pattern must be a str such as "M*-E", got {type(pattern).__name__}.'
            )
        symbols = "".join(pattern.split())
        check_size("the number of layers", len(symbols), MOST_LAYERS)
        base = dataclasses.asdict(self)
        base["num_key_value_heads"] = self.num_key_value_heads or self.num_attention_heads
        base["head_dim"] = self.head_dim or self.hidden_size // self.num_attention_heads
        for symbol in (symbol for symbol in symbols if symbol not in _KINDS):
            raise ShardingError(
                f'the pattern has "{symbol}" at position {symbols.index(symbol)}; a layer is '
                "M (Mamba), * (attention), - (MLP) or E (experts)."
            )
        kinds = [_KINDS[symbol] for symbol in symbols]
        return [
            kind(**{f.name: base[f.name] for f in dataclasses.fields(kind) if f.name in base})
            for kind in kinds
        ]


def symbol_of(layer: object) -> str:
    for symbol, kind in _KINDS.items():
        if isinstance(layer, LayerConfig) and isinstance(layer, kind):
            layer.__post_init__()  # It may have been changed since it was made.
            return symbol
    raise TypeError(f"a layer must come from Config.layers, got {type(layer).__name__}.")
