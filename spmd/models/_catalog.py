"""The published models, as patterns and configs."""

from __future__ import annotations

from typing import Any

from spmd.models._config import Config


def _llama3(layers: int, width: int, inner: int) -> tuple[str, Config]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": width // 128}
    return "*-" * layers, Config(vocab_size=128256, num_key_value_heads=8, block="*-", **sizes)  # type: ignore[arg-type]


HYBRIDS = {
    "llama3-8b": _llama3(32, 4096, 14336),
    "llama3-70b": _llama3(80, 8192, 28672),
    "llama3-405b": _llama3(126, 16384, 53248),
    "mixtral-8x7b": (
        "*E" * 32,
        Config(
            vocab_size=32000,
            hidden_size=4096,
            intermediate_size=14336,
            num_attention_heads=32,
            num_key_value_heads=8,
            rope_theta=1e6,
            block="*E",
        ),
    ),
    "nemotron-h-8b": (
        "M-M-M-M*-" + "M-M-M-M-M*-" * 3 + "M-" * 5,
        Config(
            vocab_size=131072,
            hidden_size=4096,
            intermediate_size=21504,
            hidden_act="relu2",
            num_attention_heads=32,
            num_key_value_heads=8,
            rope_theta=None,
            mamba_num_heads=128,
        ),
    ),
}


def hugging_face_config(name: str) -> dict[str, Any]:
    """The config of the Transformers model that a built-in one stands for."""
    if name == "gpt2":
        return {"model_type": "gpt2"}
    pattern, config = HYBRIDS[name]
    keys = "vocab_size hidden_size intermediate_size num_attention_heads num_key_value_heads"
    fields = {key: getattr(config, key) for key in keys.split()}
    if not config.block:
        kinds = {"M": "mamba", "*": "attention", "-": "mlp"}
        return fields | {
            "model_type": "nemotron_h",
            "layers_block_type": [kinds[s] for s in pattern],
        }
    kind = "mixtral" if "E" in pattern else "llama"
    return fields | {"model_type": kind, "num_hidden_layers": len(pattern) // 2}
