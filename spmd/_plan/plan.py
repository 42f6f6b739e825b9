from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from spmd import _core
from spmd._core import Collective, DistTensorSpec, ProcessMesh, ShardingError, Value
from spmd._graph import Graph
from spmd._plan import costs, explain, reader, search, writer
from spmd._plan.cluster import Cluster
from spmd._runtime import program
from spmd._text import files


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
    """A layout for every tensor of a graph, the collectives between them, and what it all costs.

    `propagate`, `optimize` and `load_plan` make one.
    """

    graph: Graph
    mesh: ProcessMesh
    cluster: Cluster
    meshes: list[costs.Alternative]  # The ranking, if `optimize` chose the mesh.

    def __init__(
        self,
        graph: Graph,
        mesh: ProcessMesh,
        core: _core.Plan,
        cluster: Cluster,
        pins: Mapping[str, Any],
        bound: float | None = None,
    ) -> None:
        self.graph, self.mesh, self.cluster = graph, mesh, cluster
        self.meshes = []
        self._core, self._bound = core, bound
        self._pins = {key: str(mesh._layout(layout)) for key, layout in pins.items()}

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
        found = self._core.gradients()
        sources = {**self.graph._sources["input"], **self.graph._sources["parameter"]}
        return Specs({name: found[v.id][1] for name, v in sources.items() if v.id in found})

    @functools.cached_property
    def collectives(self) -> list[Collective]:
        """In the order that they run."""
        return self._core.collectives()

    @property
    def fallbacks(self) -> list[str]:
        """The names of the nodes that have no rule, and so run replicated."""
        return [entry.name for entry in self.graph._entries if entry.is_fallback]

    @property
    def pins(self) -> dict[str, str]:
        return dict(self._pins)

    @property
    def training(self) -> bool:
        return self._core.loss is not None

    @property
    def recomputed(self) -> list[str]:
        """The blocks whose activations are made again in backward."""
        return program.training(self._core).recomputed

    @property
    def time(self) -> float:
        """Seconds for one step on `cluster`."""
        return self._estimate.time

    @property
    def time_parts(self) -> dict[str, float]:
        return dict(self._estimate.time_parts)

    @property
    def memory(self) -> int:
        """The peak bytes on the fullest device."""
        return self._estimate.memory

    @property
    def memory_parts(self) -> dict[str, int]:
        return dict(self._estimate.memory_parts)

    @property
    def fits(self) -> bool:
        return self.memory <= self.cluster.memory

    @property
    def gap(self) -> float | None:
        """(time - bound) / bound, where no candidate beats the bound. None if propagated."""
        if self._bound is None:
            return None
        excess = max(0.0, self.time - self._bound)
        return excess / self._bound if self._bound else excess and float("inf")

    @functools.cached_property
    def recipes(self) -> list[costs.Alternative]:
        """The usual ways to parallelise, on this mesh and at these costs, without the pins."""
        plans = search.recipe_plans(self.graph, self.mesh, self.cluster, self.training)
        return [costs.measure(name, plan, self.cluster) for name, plan in plans.items()]

    def explain(self, name: str) -> str:
        """Why the tensors that a name or glob matches lie as they do, and the next best way."""
        return explain.explain(self, name)

    def save(self, path: files.Pathlike) -> None:
        """Writes the plan and its graph as JSON. A failure leaves an existing file as it was."""
        files.write_text(path, self._text)

    def __repr__(self) -> str:
        kinds = Counter(collective.kind for collective in self.collectives)
        traffic = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
        return (
            f"Plan({len(self.graph.nodes)} nodes on mesh {self.mesh}: "
            f"{traffic or 'no collectives'}; {len(self.fallbacks)} fallbacks)"
        )

    def __eq__(self, other: object) -> bool:
        return self._text == other._text if isinstance(other, Plan) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._text)

    def __reduce__(self) -> tuple[Any, ...]:
        return _parse, ("a pickled plan", self._text), {"meshes": self.meshes}

    def __copy__(self) -> Plan:
        return self._on(self.graph)

    def __deepcopy__(self, memo: object) -> Plan:
        return self._on(self.graph)  # A graph never changes.

    @functools.cached_property
    def _text(self) -> str:
        return writer.to_text(self)

    @functools.cached_property
    def _estimate(self) -> costs.Estimate:
        return costs.estimate(self._core, self.cluster)

    @functools.cached_property
    def _collective_seconds(self) -> list[float]:
        return _core.collective_seconds(self._core, self.cluster._native())

    def _on(self, graph: Graph) -> Plan:
        """The same choices, for an equal graph."""
        core = self._core if graph is self.graph else self._core.on(graph._core)
        plan = Plan(graph, self.mesh, core, self.cluster, self._pins, self._bound)
        plan.meshes = list(self.meshes)
        return plan

    def _specs(self, values: Mapping[str, Value]) -> Specs:
        return Specs({name: self._core.spec(value.id) for name, value in values.items()})


def _parse(path: files.Pathlike, text: str) -> Plan:
    return Plan(*reader.from_text(path, text))


def load_plan(path: files.Pathlike) -> Plan:
    """Reads what `plan.save` wrote. It runs no code from the file."""
    return _parse(path, files.read_text(path, reader.MOST_MIB))
