"""What a plan asks of each equation. Iterations that it treats alike compare equal."""

from __future__ import annotations

from typing import NamedTuple

from spmd._core import DistTensorSpec, ShardingError, Value
from spmd._graph import core_of
from spmd._plan.contents import PlanContents
from spmd.jax._importer import Body, Imported
from spmd.jax._routes import Placement, Route, stops
from spmd.jax._sharding import partition_spec


class EquationConstraints(NamedTuple):
    operands: tuple[Route, ...]  # The way to the layout that each is read in.
    results: tuple[Route, ...]  # The way from the layout that each is made in to the plan's.
    region: int | None  # Neighbours with the same number are recomputed together.
    regathers: bool  # Backward gathers its weights again.
    bodies: tuple[BodyConstraints, ...]


class BodyConstraints(NamedTuple):
    entries: tuple[Route, ...]  # As `results`, for the inputs that a scan slices.
    equations: tuple[EquationConstraints, ...]


def placement(name: str, spec: DistTensorSpec) -> Placement:
    try:
        return Placement(partition_spec(spec), bool(spec.partial))
    except ShardingError as error:
        raise ShardingError(
            f'the plan cannot run "{name}": {error} Plan with spmd.optimize(..., stack="jax").'
        ) from None


def check_expressible(plan: PlanContents) -> None:
    graph = core_of(plan.graph)
    for value, name in enumerate(graph.value_names()):
        placement(name, plan.core.spec(value))
    for node, op in zip(graph.nodes(), plan.ops, strict=True):
        for spec in (*op.inputs, *op.outputs):
            placement(node.name, spec)


class Constraints:
    """Reads a plan for the graph that the bodies were imported into."""

    def __init__(self, plan: PlanContents) -> None:
        graph = core_of(plan.graph)
        self._plan, self._nodes = plan, graph.nodes()
        # The function's own checkpoints are still in its jaxpr.
        chosen = set(plan.training.recomputed) - graph.recomputed().keys()
        regions = [range(*span) for name, span in graph.layers().items() if name in chosen]
        self._region_of = {node: region for region in regions for node in region}
        self._regathering = {each.node for each in plan.program.forward() if each.regathered}
        self._makers = {
            value: (index, position)
            for index, node in enumerate(self._nodes)
            for position, value in enumerate(node.outputs)
        }

    def held(self, value: Value) -> Placement:
        return placement(value.name, self._plan.core.spec(value.id))

    def of_body(self, body: Body, entries: int = 0, is_recomputed: bool = False) -> BodyConstraints:
        """The last `entries` inputs are slices. `is_recomputed`: the body lies in a region."""
        regions: dict[range, int] = {}
        equations = []
        for imported in body.equations:
            region = None if is_recomputed else self._region_around(imported.nodes)
            number = None if region is None else regions.setdefault(region, len(regions))
            equations.append(self._of_equation(imported, number, is_recomputed))
        sliced = body.inputs[len(body.inputs) - entries :]
        return BodyConstraints(tuple(map(self._made_and_held, sliced)), tuple(equations))

    def _of_equation(
        self, imported: Imported, region: int | None, is_recomputed: bool
    ) -> EquationConstraints:
        own = list(imported.nodes)
        if imported.bodies:
            spans = (each.nodes for body in imported.bodies for each in body.equations)
            inner = {node for span in spans for node in span}
            own = [node for node in own if node not in inner]
        made = {value for node in own for value in self._nodes[node].outputs}
        is_recomputed = is_recomputed or region is not None
        bodies = (
            self.of_body(body, sum(value.id in made for value in body.inputs), is_recomputed)
            for body in imported.bodies
        )
        return EquationConstraints(
            tuple(self._to_reader(value, own) for value in imported.operands),
            tuple(self._made_and_held(v) if v.id in made else () for v in imported.results),
            region,
            not self._regathering.isdisjoint(own),
            tuple(bodies),
        )

    def _region_around(self, nodes: range) -> range | None:
        region = self._region_of.get(nodes.start)
        if region is None or nodes.stop > region.stop:
            return None
        return region if nodes or nodes.start > region.start else None

    def _made_and_held(self, value: Value) -> Route:
        node, position = self._makers[value.id]
        made, held = self._plan.ops[node].outputs[position], self._plan.core.spec(value.id)
        if made == held:
            return (self.held(value),)
        return (placement(value.name, made), *stops(made, held), self.held(value))

    def _to_reader(self, value: Value, nodes: list[int]) -> Route:
        read, held = self._as_read(value.id, nodes), self._plan.core.spec(value.id)
        if read is None or read.is_partial:
            return ()
        return (*stops(held, held._placed(self._plan.mesh, list(read.cuts))), read)

    def _as_read(self, value: int, nodes: list[int]) -> Placement | None:
        """How the first of `nodes` to read a value takes it.

        A transpose that only suits the value to a rule is looked through, since XLA runs none.
        """
        index = next((each for each in nodes if value in self._nodes[each].inputs), None)
        if index is None:
            return None
        node = self._nodes[index]
        later = self._as_read(node.outputs[0], nodes) if node.op == "transpose" else None
        if later is None:
            return placement(node.name, self._plan.ops[index].inputs[node.inputs.index(value)])
        order = list(node.attrs["perm"])
        cuts = type(later.cuts)(*(later.cuts[order.index(dim)] for dim in range(len(order))))
        return later._replace(cuts=cuts)
