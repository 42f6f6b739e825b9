"""Gives one module the tree of another, with other tensors under the same names."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from spmd._core import ShardingError


def mirror(
    module: torch.nn.Module, root: torch.nn.Module, convert: Callable[[str, torch.Tensor], Any]
) -> None:
    """Each tensor becomes `convert(name, tensor)`, and tied ones stay tied."""
    converted: dict[int, Any] = {}
    for path, source in module.named_modules(remove_duplicate=False):
        holder = root
        if path:
            parent, _, name = path.rpartition(".")
            holder = torch.nn.Module()
            root.get_submodule(parent).add_module(name, holder)
        holder.training = source.training
        for name, tensor in (*source._parameters.items(), *source._buffers.items()):
            if tensor is None:
                continue
            is_saved = name not in source._non_persistent_buffers_set
            if id(tensor) not in converted:
                is_lost = tensor.is_meta and not is_saved
                values = _recomputed(module, path, name) if is_lost else tensor
                converted[id(tensor)] = convert(f"{path}.{name}" if path else name, values)
            if name in source._parameters:
                holder.register_parameter(name, converted[id(tensor)])
            else:
                holder.register_buffer(name, converted[id(tensor)], is_saved)


def _recomputed(module: torch.nn.Module, path: str, name: str) -> torch.Tensor:
    """A buffer that no checkpoint holds, such as rotary frequencies, from a meta-device model."""
    owner = module.get_submodule(path)
    ghosts = dict(owner._buffers)
    if hasattr(module, "_init_weights"):  # Hugging Face's models can fill their own.
        try:
            for key, ghost in ghosts.items():
                if ghost is not None:
                    owner._buffers[key] = torch.full_like(ghost, -7, device="cpu")
            module._init_weights(owner)
            if not (owner._buffers[name] == -7).all():
                return owner._buffers[name]
        finally:
            owner._buffers.update(ghosts)
    raise ShardingError(
        f'parallelize: the buffer "{path}.{name}" is on the meta device, and no checkpoint holds '
        "it. Give it its values first."
    )
