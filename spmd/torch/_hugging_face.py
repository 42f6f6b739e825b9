"""Hugging Face models from their configs alone. No weights are read, and no remote code runs."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from spmd._core import ShardingError
from spmd._text.names import suggest

_HEADS = {  # In order of preference, with the ending of their classes' names.
    "SEQ_TO_SEQ_CAUSAL_LM": "ForConditionalGeneration",
    "MASKED_LM": "ForMaskedLM",
    "CAUSAL_LM": "ForCausalLM",
    "IMAGE_CLASSIFICATION": "ForImageClassification",
}
_LONGEST_SEQ = 8192


def make_config(fields: Mapping[str, Any]) -> Any:
    transformers.logging.set_verbosity_error()
    kind = fields["model_type"]
    if kind not in transformers.CONFIG_MAPPING:
        if "auto_map" in fields:
            raise ShardingError(
                f'the model type "{kind}" needs code from its repository, which spmd does not run. '
                "Build the model yourself, and pass it to spmd.torch.capture."
            )
        hint = suggest(kind, transformers.CONFIG_MAPPING) or "Try a newer release."
        raise ShardingError(f'Transformers knows no model type "{kind:.200}". {hint}')
    try:
        return transformers.CONFIG_MAPPING[kind].from_dict(
            {k: v for k, v in fields.items() if k != "quantization_config"}
        )
    except Exception as error:
        raise ShardingError(
            f"Transformers refuses the config: {' '.join(str(error).split()):.300}"
        ) from error


def make_model(config: Any, dtype: torch.dtype) -> Any:
    """The config's own architecture if it returns a loss, and otherwise the type's usual one."""
    tables = (getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in _HEADS)
    found = [table.get(config.model_type, ()) for table in tables]
    names = [name for entry in found for name in ([entry] if isinstance(entry, str) else entry)]
    endings = (
        *_HEADS.values(),
        "ForSequenceClassification",
        "ForTokenClassification",
        "LMHeadModel",
    )
    names[:0] = [
        n
        for n in config.architectures or ()
        if str(n).endswith(endings) and hasattr(transformers, n)
    ]
    if not names:
        raise ShardingError(
            f'the model type "{config.model_type}" has no head for text or image classes. '
            "Build the model yourself, and pass it to spmd.torch.capture."
        )
    try:
        return getattr(transformers, names[0])._from_config(config, dtype=dtype)
    except Exception as error:
        raise ShardingError(
            f"Transformers cannot build {names[0]}: {' '.join(str(error).split()):.300}"
        ) from error


def make_inputs(model: Any, batch: int, seq: int | None) -> dict[str, Any]:
    config, name = model.config.get_text_config(), type(model).__name__
    if model.main_input_name == "pixel_values":
        side = getattr(config, "image_size", 224)
        shape = (
            batch,
            getattr(config, "num_channels", 3),
            *((side, side) if isinstance(side, int) else side),
        )
        return {
            "pixel_values": torch.randn(shape, dtype=model.dtype),
            "labels": torch.randint(config.num_labels, (batch,)),
        }
    longest = getattr(config, "max_position_embeddings", None) or 1024
    has_table = any(
        n.endswith(("wpe", "position_embeddings", "embed_positions"))
        for n, _ in model.named_modules()
    )
    if seq is not None and seq > longest and has_table:
        raise ShardingError(f"{name} takes at most {longest} positions, got {seq}.")
    ids = torch.randint(config.vocab_size, (batch, seq or min(longest, _LONGEST_SEQ)))
    inputs: dict[str, Any] = {"input_ids": ids, "labels": ids}
    if "Classification" in name:
        inputs["labels"] = torch.randint(config.num_labels, ids.shape[: 1 + ("Token" in name)])
    if "use_cache" in inspect.signature(model.forward).parameters:
        inputs["use_cache"] = False
    return inputs


def reduced(fields: Mapping[str, Any], ranks: int) -> dict[str, Any]:
    """The config at a size that local processes can train, in multiples of the number of ranks."""
    unit = math.lcm(ranks, 2)
    heads, width = 2 * unit, 16 * unit
    sizes = {
        "num_hidden_layers n_layer num_layers num_decoder_layers encoder_layers decoder_layers": 2,
        "num_attention_heads n_head num_heads": heads,
        "encoder_attention_heads decoder_attention_heads": heads,
        "num_key_value_heads num_local_experts num_experts n_routed_experts": unit,
        "hidden_size n_embd d_model": width,
        "head_dim d_kv ssm_state_size state_size chunk_size": 8,
        "intermediate_size moe_intermediate_size d_ff encoder_ffn_dim decoder_ffn_dim vocab_size": 2
        * width,
        "mamba_num_heads": 2 * heads,
        "mamba_head_dim": 8,
        "num_experts_per_tok n_groups": 2,
        "pad_token_id bos_token_id eos_token_id decoder_start_token_id": 1,
    }
    full = make_config(fields).to_dict()
    small = {
        k: size for names, size in sizes.items() for k in names.split() if full.get(k) is not None
    }
    if (
        full.get("num_key_value_heads") == full.get("num_attention_heads")
        and "num_key_value_heads" in small
    ):
        small["num_key_value_heads"] = heads
    if "expand" in full and "num_heads" in small:  # Mamba-2's heads make up the widened width.
        small["num_heads"] = full["expand"] * width // 8
    for key in ("layer_types", "layers_block_type", "mlp_layer_types"):
        if kinds := full.get(key):  # One layer of each kind, and two at least.
            small[key] = (list(dict.fromkeys(kinds)) * 2)[: max(2, len(set(kinds)))]  # type: ignore[assignment]
            small["num_hidden_layers"] = max(2, len(set(kinds)))
    return small
