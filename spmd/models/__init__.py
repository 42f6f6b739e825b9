"""Built-in models, which need no framework. They use Hugging Face's names and shapes."""

from __future__ import annotations

import difflib
import numbers

from spmd._core import DistTensorSpec, ShardingError
from spmd._graph.graph import Graph
from spmd._modes.static import trace
from spmd.models import _gpt2

__all__ = ["load", "names"]

_MODELS = {"gpt2": _gpt2.Config()}


def names() -> list[str]:
    return list(_MODELS)


def load(name: str, batch: int = 8, seq: int | None = None) -> Graph:
    """The graph of a model that takes `input_ids` and `labels`, and returns `loss` and `logits`.

    `seq` defaults to the longest sequence that the model takes.
    """
    if not isinstance(name, str):
        raise TypeError(f"a model's name must be a str, got {type(name).__name__}.")
    if name not in _MODELS:
        near = difflib.get_close_matches(name.lower(), _MODELS, 1)
        hint = f'Did you mean "{near[0]}"?' if near else f"There are: {', '.join(_MODELS)}."
        raise ShardingError(f'there is no built-in model "{name}". {hint}')
    config = _MODELS[name]
    seq = config.positions if seq is None else seq
    for label, size, most in (("batch", batch, 2**24), ("seq", seq, config.positions)):
        if not isinstance(size, numbers.Integral) or isinstance(size, bool):
            raise TypeError(f"{name}: {label} must be an int, got {type(size).__name__}.")
        if not 1 <= size <= most:
            raise ShardingError(f"{name}: {label} must be between 1 and {most}, got {size}.")

    ids = DistTensorSpec([batch, seq], dtype="i64")
    graph = trace(_gpt2.GPT2(config), ids, ids)
    graph._default_pins = dict(_gpt2.MEGATRON_PINS)
    return graph
