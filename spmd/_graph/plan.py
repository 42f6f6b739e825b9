from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from spmd import _core
from spmd._core import Collective, DistTensorSpec, ProcessMesh, ShardingError, Value
from spmd._graph.graph import Graph


class Specs(list[DistTensorSpec]):
    """A list of specs that can also be read by name."""

    def __init__(self, named: Mapping[str, DistTensorSpec]) -> None:
        super().__init__(named.values())
        self._named = dict(named)

    def __getitem__(self, key: Any) -> Any:
        return self._named[key] if isinstance(key, str) else super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        return key in self._named if isinstance(key, str) else super().__contains__(key)

    def keys(self) -> list[str]:
        return list(self._named)

    def values(self) -> list[DistTensorSpec]:
        return list(self)

    def items(self) -> list[tuple[str, DistTensorSpec]]:
        return list(self._named.items())


class Plan:
    """A layout for every tensor of a graph, and the collectives between them."""

    def __init__(self, graph: Graph, mesh: ProcessMesh, core: _core.Plan) -> None:
        self.graph, self.mesh, self._core = graph, mesh, core

    def __getitem__(self, name: str) -> DistTensorSpec:
        """The spec of an input, a parameter, a node's result or an output."""
        if not isinstance(name, str):
            raise TypeError(f"a plan is indexed by a tensor's name, got {type(name).__name__}.")
        values = self.graph._core.get(name)
        if len(values) > 1:
            raise ShardingError(f'"{name}" has {len(values)} outputs; name one, as "{name}[0]".')
        return self._core.spec(values[0])

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.graph._core.has(name)

    def __iter__(self) -> Iterator[str]:
        """The name of each tensor."""
        return iter(self.graph._core.value_names())

    @property
    def inputs(self) -> Specs:
        return self._specs(self.graph._sources["input"])

    @property
    def parameters(self) -> Specs:
        return self._specs(self.graph._sources["parameter"])

    @property
    def outputs(self) -> Specs:
        return self._specs(self.graph._outputs)

    @property
    def gradients(self) -> Specs:
        """In a plan for training, the specs of the inputs' and parameters' finished gradients."""
        backward = self._core.backward()
        found = backward[1] if backward else {}
        sources = {**self.graph._sources["input"], **self.graph._sources["parameter"]}
        return Specs({name: found[v.id][1] for name, v in sources.items() if v.id in found})

    @functools.cached_property
    def collectives(self) -> list[Collective]:
        """In the order that they run."""
        return self._core.collectives()

    @property
    def fallbacks(self) -> list[str]:
        """The names of the nodes that have no rule, and so run replicated."""
        return [name for name, *_, is_fallback in self.graph._core.nodes() if is_fallback]

    def __repr__(self) -> str:
        kinds = Counter(collective.kind for collective in self.collectives)
        traffic = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
        return (
            f"Plan({len(self.graph.nodes)} nodes on mesh {self.mesh}: "
            f"{traffic or 'no collectives'}; {len(self.fallbacks)} fallbacks)"
        )

    def _specs(self, values: Mapping[str, Value]) -> Specs:
        return Specs({name: self._core.spec(value.id) for name, value in values.items()})


def fit_pins(
    pins: Mapping[str, tuple[str | None, ...]], mesh: ProcessMesh
) -> dict[str, tuple[str | None, ...]]:
    """A built-in model's own pins, less the axes that the mesh lacks."""
    axes = {axis for layout in pins.values() for axis in layout if axis}
    if axes and axes.isdisjoint(mesh.dim_names):
        raise ShardingError(
            f"the model's own pins use the axes {' and '.join(sorted(axes))}, but mesh {mesh} has "
            "none of them. Rename the mesh's axes, or give pins of your own."
        )
    return {
        key: tuple(axis if axis in mesh.dim_names else None for axis in layout)
        for key, layout in pins.items()
    }


def propagate(
    graph: Graph, mesh: ProcessMesh, pins: Mapping[str, Any] | None = None, training: bool = False
) -> Plan:
    """Lays out every tensor of `graph`, starting from the layouts in `pins`.

    A key names an input, a parameter, a node or an output: exactly, or as a glob whose `*` crosses
    dots. With `pins=None`, a built-in model uses its own. `training` adds the backward pass,
    which starts from the output named `loss`, or the only output.
    """
    for name, value, kind in (("graph", graph, Graph), ("mesh", mesh, ProcessMesh)):
        if not isinstance(value, kind):
            raise TypeError(
                f"propagate: {name} must be a {kind.__name__}, got {type(value).__name__}."
            )
    if pins is None:
        pins = fit_pins(graph._default_pins, mesh)
    if not isinstance(pins, Mapping):
        raise TypeError(
            f'propagate: pins must be a dict such as {{"x": "[dp, _]"}}, got {type(pins).__name__}.'
        )
    return Plan(graph, mesh, _core.propagate(graph._core, mesh, list(pins.items()), bool(training)))
