"""Saves strided tensors as plain shards, since torch.distributed.checkpoint needs each rank to
hold one block. That goes for a parameter, and for an optimizer's state of its shape."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from spmd._core import DistTensorSpec
from spmd.torch._groups import Groups
from spmd.torch._placements import in_mesh_order
from spmd.torch._wrapper import Wrapper, localize


class Storage:
    """How one parameter or buffer is held, and how it is saved."""

    def __init__(self, name: str, spec: DistTensorSpec, groups: Groups) -> None:
        self._groups = groups
        # An optimizer cannot update the terms of a sum, so a pending one is made at each use.
        self.wrapper = Wrapper(name, spec._reduced, groups)
        self.is_strided = any(len(runs) > 1 for runs in spec._runs(groups.rank))
        self._plain = (
            Wrapper(name, in_mesh_order(spec._reduced), groups) if self.is_strided else None
        )

    def fits(self, tensor: Any) -> bool:
        return isinstance(tensor, torch.Tensor) and list(tensor.shape) == self.wrapper.spec.shape

    def held(self, tensor: torch.Tensor) -> Any:
        return self._as(self.wrapper, tensor)

    def unloaded(self, dtype: torch.dtype) -> Any:
        """Until a checkpoint is loaded, using it gives NaN."""
        shape, fill = (
            self.wrapper.spec.local_shape(self._groups.rank),
            torch.nan if dtype.is_floating_point else 0,
        )
        return self.wrapper(torch.full(shape, fill, dtype=dtype, device=self._groups.device))

    def saved(self, tensor: torch.Tensor) -> Any:
        return tensor if self._plain is None else self._as(self._plain, tensor)

    def _as(self, wrapper: Wrapper, tensor: torch.Tensor) -> Any:
        shard = localize(tensor, wrapper.spec, self._groups)  # It may be a view of the whole.
        return wrapper(shard.clone(memory_format=torch.contiguous_format))


_STORAGES = WeakIdKeyDictionary()  # Of the parameters that are strided.
_WATCHED: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


def watch_optimizers_of(parameter: torch.nn.Parameter, storage: Storage) -> None:
    _STORAGES[parameter] = storage
    _watch_steps()


@functools.cache
def _watch_steps() -> None:
    """An optimizer has no state to save until its first step, which is when we learn of it."""
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if optimizer not in _WATCHED:
        _WATCHED.add(optimizer)
        optimizer.register_state_dict_post_hook(_save)
        optimizer.register_load_state_dict_post_hook(_restore)
        _restore(optimizer)  # It may have loaded its state already.


def _converted(state: Any, storage: Storage, convert: Any) -> Any:
    return pytree.tree_map_only(DTensor, lambda t: convert(t) if storage.fits(t) else t, state)


def _save(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    for group, packed in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for parameter, key in zip(group["params"], packed["params"], strict=True):
            if (storage := _STORAGES.get(parameter)) and key in saved["state"]:
                saved["state"][key] = _converted(saved["state"][key], storage, storage.saved)


def _restore(optimizer: torch.optim.Optimizer) -> None:
    for parameter in (p for group in optimizer.param_groups for p in group["params"]):
        if (storage := _STORAGES.get(parameter)) and parameter in optimizer.state:
            optimizer.state[parameter] = _converted(
                optimizer.state[parameter], storage, storage.held
            )
