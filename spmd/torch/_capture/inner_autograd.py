"""Lets a hand-written backward call `torch.autograd.grad`, and records what that runs.

Autograd works below the level that export records. It saves the results of a composite op's parts,
and hands each saved tensor back as a new object. Export would take both for constants.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot, set_proxy_slot

from spmd.torch._capture.tape import storage_of, tensors_in


def _memory_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


class InnerAutograd:
    """Takes each op of one backward before the tape does."""

    def __init__(self) -> None:
        self._mode = get_proxy_mode()
        self._slots: dict[tuple[Any, ...], Any] = {}  # Export's record of each tensor.

    def __call__(self, op: Any, args: Any, kwargs: Any, record: Callable[[], Any]) -> Any:
        if torch.is_grad_enabled():
            with self._mode:
                result = op.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        for tensor in tensors_in((args, kwargs)):
            self._recognize(tensor)
        result = record()
        for tensor in tensors_in(result):
            self._recognize(tensor)
        return result

    def _recognize(self, tensor: torch.Tensor) -> None:
        tracer = self._mode.tracer
        if (slot := get_proxy_slot(tensor, tracer, None)) is not None:
            self._slots[_memory_of(tensor)] = slot
        elif isinstance(tensor, FakeTensor) and tensor.constant is None:
            if _memory_of(tensor) not in self._slots:
                raise RuntimeError("it differentiates a graph that was built in forward")
            set_proxy_slot(tensor, tracer, self._slots[_memory_of(tensor)])
