"""Carries a plan's choices over to another capture of the same module."""

from __future__ import annotations

import difflib
from typing import Any

from spmd import _core
from spmd._core import ShardingError, Value
from spmd._graph import Graph
from spmd._plan.plan import Plan
from spmd._runtime import program

# They come and go with autocast and with how gradients are stopped, and leave the work as it is.
_INCIDENTAL = ("aten.detach", "aten.alias", "aten._to_copy", "aten.copy", "custom_backward")


def _work(graph: Graph) -> dict[int, tuple[Any, ...]]:
    """What each node does, whatever its name and dtypes."""
    return {
        node: (
            *entry.op.split(".")[:2],  # A fallback also names its overload.
            *(tuple(graph._core.value(v).spec.shape) for v in (*entry.inputs, *entry.outputs)),
        )
        for node, entry in enumerate(graph._entries)
        if not entry.op.startswith(_INCIDENTAL)
    }


def _matching_nodes(old: Graph, new: Graph) -> dict[int, int]:
    """The old node for each new one that has one."""
    before, after = _work(old), _work(new)
    if [*before.values()] == [*after.values()]:
        return dict(zip(after, before, strict=True))
    matcher = difflib.SequenceMatcher(None, [*before.values()], [*after.values()], autojunk=False)
    old_nodes, new_nodes = list(before), list(after)
    return {
        new_nodes[second + offset]: old_nodes[first + offset]
        for first, second, length in matcher.get_matching_blocks()
        for offset in range(length)
    }


def attrs_of(graph: Graph, node: int) -> str:
    def is_attr(name: str, value: Any) -> bool:
        items = value if isinstance(value, list) else [value]
        return name != "dtype" and not any(isinstance(item, Value) for item in items)

    return repr([item for item in graph._core.keywords(node).items() if is_attr(*item)])


def _does_the_same_work(old: Graph, new: Graph, nodes: dict[int, int]) -> bool:
    """Nodes that only save something for a hand-written backward do not count."""
    needed = {value.id for value in (*new._outputs.values(), *new._origin.updates.values())}
    for node, entry in reversed(list(enumerate(new._entries))):
        if needed.isdisjoint(entry.outputs):
            continue
        if node not in nodes and not entry.op.startswith(_INCIDENTAL):
            return False
        needed.update(entry.inputs[: len(entry.outputs) if entry.op == "custom_backward" else None])
    return (
        old.outputs == new.outputs
        and len(nodes) == len(_work(old))
        and all(
            old._entries[before].is_fallback or attrs_of(old, before) == attrs_of(new, after)
            for after, before in nodes.items()
        )
    )


def transfer(plan: Plan, graph: Graph, trains: bool, may_differ: bool = False) -> Plan:
    """The plan for `graph`, which must do the same work as the plan's own unless it `may_differ`.

    Nodes that both graphs have keep their strategies, and propagation lays out the rest.
    """
    try:
        return plan._on(graph)
    except ShardingError:
        nodes = _matching_nodes(plan.graph, graph)
        if not may_differ and not _does_the_same_work(plan.graph, graph, nodes):
            raise

    old, mesh, names = plan.graph, plan.mesh, graph._core.value_names()
    values: dict[int, int] = {}  # The old value for each new one that has one.
    for after, before in nodes.items():
        values.update(zip(graph._entries[after].outputs, old._entries[before].outputs, strict=True))
    named = [(graph._sources[kind], old._sources[kind]) for kind in graph._sources]
    for ours, theirs in (*named, (graph._outputs, old._outputs)):
        shared = [n for n in ours if n in theirs and ours[n].spec.shape == theirs[n].spec.shape]
        values |= {ours[name].id: theirs[name].id for name in shared}
    pins = [(names[after], plan._core.spec(before).layout) for after, before in values.items()]
    spread = _core.propagate(graph._core, mesh, pins, trains)

    old_ops, choices = program.ops(plan._core), program.training(plan._core)
    ops = [old_ops[nodes[n]] if n in nodes else op for n, op in enumerate(program.ops(spread))]
    training = program.Training(
        choices.recomputed,
        [after for after, before in values.items() if before in choices.kept],
        {
            after: choices.pending[before]
            for after, before in nodes.items()
            if before in choices.pending
        },
        {
            after: choices.meetings[before]
            for after, before in values.items()
            if before in choices.meetings
        },
    )
    layouts = [spread.spec(value).layout for value in range(len(names))]
    operands = [[[spec.layout for spec in side] for side in (op.inputs, op.outputs)] for op in ops]
    try:
        core = _core.restore(graph._core, mesh, layouts, operands, training if trains else None)
    except ShardingError:  # Some strategy does not suit the new dtypes.
        core = spread
    return Plan(graph, mesh, core, plan.cluster, {})
