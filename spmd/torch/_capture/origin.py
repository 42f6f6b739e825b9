"""What a graph was captured from, and how its values map back to the call."""

from __future__ import annotations

import inspect
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from spmd._graph import Graph, front_end_of
from spmd.torch._capture.python_state import PythonState, Setting
from spmd.torch._capture.tape import storage_of
from spmd.torch._faults import Fault, refuse
from spmd.torch._module import map_tensors


class CallMode(NamedTuple):
    """What surrounds a call, and may change what it computes."""

    device_type: str
    autocast: torch.dtype | None
    records_gradients: bool

    @classmethod
    def current(cls, device_type: str) -> CallMode:
        casts = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(
            device_type
        )
        dtype = torch.get_autocast_dtype(device_type) if casts else None
        return cls(device_type, dtype, torch.is_grad_enabled())


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    def end(tensor: torch.Tensor) -> int:
        last = sum(
            (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        return int(tensor.data_ptr() + (last + 1) * tensor.element_size())

    return bool(a.data_ptr() < end(b) and b.data_ptr() < end(a))


@dataclass
class Origin:
    module: weakref.ref[torch.nn.Module]
    fingerprint: list[Any]  # Of the Python state that the call could reach.
    changed_paths: tuple[str, ...]  # The parts of that state which a call may change.
    signature: inspect.Signature
    example: Any  # The args and kwargs, with their tensors on the meta device.
    settings: dict[str, Any]  # The arguments that are not tensors.
    python_settings: list[Setting]
    mode: CallMode
    asks_grad_mode: bool
    uses_autocast: bool  # Inside the call, and for whichever device.
    faults: list[Fault]
    result: Any  # What the call returns, with an empty tensor in the place of each output.
    # The rest go by the ids of values.
    updated: set[int]  # The sources that are written.
    written_lines: dict[int, str]
    tracked_writes: set[int]  # The inputs that are written with values that take gradients.
    reached: dict[int, set[int]]  # For each output: the sources to which autograd gives gradients.
    saved: set[int]  # The sources and outputs that autograd saves for backward.
    copied: set[int]  # The outputs that are clones, which the graph leaves out.
    cloned: set[int]  # The sources of which autograd saves a clone, which the graph leaves out.
    reentrant_line: str | None  # Of a reentrant checkpoint, if there is one.
    toggled: dict[int, bool]  # The sources on which the call sets `requires_grad`.

    def describes(self, module: torch.nn.Module) -> bool:
        """Whether the module is the captured one, and has not changed since."""
        return self.module() is module and self.fingerprint == PythonState(module, {}).fingerprint(
            self.changed_paths
        )

    def suits(self, mode: CallMode) -> bool:
        # Autocast applies to one type of device, and never to the meta device.
        casts = self.uses_autocast or mode.autocast is not None
        return (
            mode.autocast == self.mode.autocast
            and (not casts or mode.device_type == self.mode.device_type)
            and (not self.asks_grad_mode or mode.records_gradients == self.mode.records_gradients)
        )

    def check_writes(self, tensors: Mapping[int, torch.Tensor]) -> None:
        """The graph takes its sources to be apart, so a write to one must not show in another."""
        sharing = defaultdict(list)
        for value, tensor in tensors.items() if self.updated else ():
            sharing[storage_of(tensor)].append(value)
        for value in self.updated:
            others = [other for other in sharing[storage_of(tensors[value])] if other != value]
            if any(_overlap(tensors[value], tensors[other]) for other in others):
                cause = (
                    "this writes to a tensor that shares its memory with another argument or weight"
                )
                refuse(
                    [Fault(self.written_lines[value], cause, "Give each a clone of its own")], True
                )

    def filled(self, outputs: Iterable[torch.Tensor]) -> Any:
        """What the call returns, given the graph's outputs in order."""
        supply = iter(outputs)
        return map_tensors(lambda _: next(supply), self.result)


def origin_of(graph: Graph) -> Origin:
    """The graph must have been captured in this process."""
    origin: Origin = front_end_of(graph).origin
    return origin
