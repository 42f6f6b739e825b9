"""A module without its weights, kept so that it can be captured again in another mode."""

from __future__ import annotations

import collections
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from spmd._graph import Graph
from spmd.torch import _example
from spmd.torch._capture.build import build_graph
from spmd.torch._capture.origin import CallMode
from spmd.torch._faults import Fault, defining_line
from spmd.torch._module import map_tensors, state_of


def _with_tensors(module: torch.nn.Module, device: torch.device | str) -> torch.nn.Module:
    """A copy with empty tensors, which shares all else that it can. Not every module can be
    deep-copied."""
    copies: dict[int, Any] = {id(child): object.__new__(type(child)) for child in module.modules()}
    for tensor in state_of(module).values():
        empty = _example.like(tensor, device)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        copies[id(tensor)] = (
            torch.nn.Parameter(empty, tensor.requires_grad) if is_parameter else empty
        )

    def copied(value: Any) -> Any:
        kind: Callable[..., Any] = type(value)
        if id(value) in copies:
            return copies[id(value)]
        if kind in (dict, collections.OrderedDict):
            return kind((key, copied(item)) for key, item in value.items())
        if kind in (list, tuple, set):
            return kind(map(copied, value))
        if kind is types.MethodType:
            return kind(value.__func__, copied(value.__self__))
        return value

    for child in module.modules():
        vars(copies[id(child)]).update(copied(vars(child)))
    return copies[id(module)]


class Skeleton:
    def __init__(self, module: torch.nn.Module, example: Any) -> None:
        self._module, self._example = _with_tensors(module, "meta"), example
        self._originals = {id(tensor) for tensor in state_of(module).values()}

    def capture(self, mode: CallMode, device: torch.device) -> Graph:
        """The caller is in that mode."""
        with FakeTensorMode(allow_non_fake_inputs=True), torch.inference_mode(False):
            module = _with_tensors(self._module, device)
            args, kwargs = map_tensors(lambda tensor: _example.like(tensor, device), self._example)
        graph = build_graph(module, args, kwargs, mode.records_gradients)
        if not self._originals.isdisjoint(map(id, graph._constants.values())):
            graph._origin.faults[:] = [
                Fault(
                    defining_line(module.forward),
                    "the module reaches its own tensors through a closure, so it cannot be "
                    "captured again for this call's autocast or grad mode",
                    "Capture it, and call parallelize, in the mode in which you call it",
                )
            ]
        return graph
