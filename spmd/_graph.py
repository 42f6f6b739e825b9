from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from spmd import _core
from spmd._core import DistTensorSpec, Value
from spmd._runtime.call import Call


@dataclass(frozen=True)
class Node:
    """One op of a graph. Its inputs and outputs are tensors' names."""

    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Entry(NamedTuple):
    """A node as the core holds it. Tensors go by id."""

    name: str
    op: str
    inputs: list[int]
    outputs: list[int]
    is_fallback: bool


class Graph:
    """Ops on named tensors, with no mesh and no layouts.

    `trace`, `torch.capture` and `models.load` make one, and `propagate` or `optimize` lays it out.
    """

    def __init__(self) -> None:
        self._core = _core.Graph()
        self._calls: list[Call] = []  # One for each node.
        self._sources: dict[str, dict[str, Value]] = {"input": {}, "parameter": {}}
        self._constants: dict[int, Any] = {}  # Arrays, by value id.
        self._trainable: set[int] = set()
        self._outputs: dict[str, Value] = {}
        self._default_pins: dict[str, tuple[str | None, ...]] = {}
        self._layer_pins: dict[str, Any] = {}
        self._name = "graph"  # For reports.
        self._lines: list[str | None] = []  # Where each node comes from.
        self._example: Any = None  # A captured call's arguments, as JSON.
        self._origin: Any = None  # What the framework that captured it needs to run it.

    @functools.cached_property
    def nodes(self) -> tuple[Node, ...]:
        name_of = self._core.value_names().__getitem__
        return tuple(
            Node(e.name, e.op, tuple(map(name_of, e.inputs)), tuple(map(name_of, e.outputs)))
            for e in self._entries
        )

    @property
    def inputs(self) -> list[str]:
        return list(self._sources["input"])

    @property
    def parameters(self) -> list[str]:
        """The names of parameters and buffers. A tied weight has several."""
        return list(self._sources["parameter"])

    @property
    def outputs(self) -> list[str]:
        return list(self._outputs)

    def __repr__(self) -> str:
        return (
            f"Graph({len(self.nodes)} nodes, {len(self.parameters)} parameters, "
            f"inputs {self.inputs}, outputs {self.outputs})"
        )

    def __copy__(self) -> Graph:
        return self  # A graph never changes.

    def __deepcopy__(self, memo: object) -> Graph:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Graph cannot be pickled; pickle a plan, and read its graph.")

    @functools.cached_property
    def _entries(self) -> list[Entry]:
        return [Entry(*fields) for fields in self._core.nodes()]

    def _add_source(
        self, name: str, spec: DistTensorSpec, kind: str, takes_gradient: bool = True
    ) -> Value:
        free = f"{kind}.{name}" if self._core.has(name) else name
        value = self._sources[kind][name] = self._core.add_source(free, spec, kind, takes_gradient)
        if takes_gradient:
            self._trainable.add(value.id)
        return value

    def _add_constant(self, name: str, spec: DistTensorSpec, array: Any) -> Value:
        value = self._core.add_source(name, spec, "constant", False)
        self._constants[value.id] = array
        return value

    def _tie(self, name: str, value: Value) -> None:
        self._core.add_alias(name, value)
        named = [*self._sources["parameter"].items(), (name, value)]
        self._sources["parameter"] = dict(sorted(named, key=lambda item: item[1].id))

    def _add_node(
        self,
        name: str,
        op: str,
        call: Call,
        results: Sequence[DistTensorSpec] | None = None,
        line: str | None = None,
    ) -> list[Value]:
        outputs = self._core.add_node(name, op, tuple(call.args), dict(call.kwargs), results)
        self._lines.append(line)
        self._calls.append(call)
        return outputs

    def _add_fallback(
        self,
        name: str,
        op: str,
        call: Call,
        results: Sequence[DistTensorSpec],
        line: str | None = None,
    ) -> list[Value]:
        """`call` takes one argument, the list of all its tensors."""
        outputs = self._core.add_fallback(name, op, list(call.args[0]), results)
        self._lines.append(line)
        self._calls.append(call)
        return outputs

    def _add_outputs(self, outputs: Mapping[str, Value]) -> list[Value]:
        """An input or a repeated output gets a node of its own, so that it can be pinned apart."""
        taken = {value.id for values in self._sources.values() for value in values.values()}
        added = []
        for name, value in outputs.items():
            if value.id in taken:
                [value] = self._add_node("assign", "assign", Call(lambda x: x, [value], {}))
            taken.add(value.id)
            self._outputs[self._core.add_output(name, value)] = value
            added.append(value)
        return added
