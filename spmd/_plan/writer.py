"""A plan as JSON, with a line for each source and node. docs/formats.md describes it."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from spmd._core import Value
from spmd._runtime import program

if TYPE_CHECKING:
    from spmd._plan.plan import Plan

FORMAT, VERSION = "spmd-plan", 2


def _argument(value: Any, names: list[str]) -> Any:
    if isinstance(value, Value):
        return {"tensor": names[value.id]}
    if isinstance(value, list):
        return [_argument(item, names) for item in value]
    if isinstance(value, complex):
        return {"complex": str(value)}
    return {"float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def _entries(plan: Plan) -> Iterator[dict[str, Any]]:
    """The graph's sources and nodes in order, each with the plan's choices for it."""
    graph, core = plan.graph, plan._core
    names, nodes = graph._core.value_names(), graph._entries
    _, kept, pending, meetings = program.training(core)
    keys = defaultdict(list)
    for sources in graph._sources.values():
        for key, source in sources.items():
            keys[source.id].append(key)
    ops = program.ops(core)
    first_outputs = {entry.outputs[0]: node for node, entry in enumerate(nodes)}

    for value, name in enumerate(names):
        kind = graph._core.kind(value)
        if kind != "result":
            entry: dict[str, Any] = {kind: name, "spec": str(core.spec(value))}
            optional: dict[str, Any] = {
                "keys": keys[value] != [name] and keys[value],
                "trains": value in graph._trainable,
            }
            optional |= {"kept": value in kept, "meets": meetings.get(value)}
            yield entry | {key: given for key, given in optional.items() if given}
        elif value in first_outputs:
            node = first_outputs[value]
            node_name, op, _, outputs, is_fallback = nodes[node]
            arguments = {k: _argument(v, names) for k, v in graph._core.keywords(node).items()}
            entry = {"node": node_name, "specs": [str(core.spec(i)) for i in outputs]}
            entry["takes"] = [str(spec.layout) for spec in ops[node].inputs]
            made = ops[node].outputs
            if made != [core.spec(i) for i in outputs]:
                entry["makes"] = [str(spec.layout) for spec in made]
            if node in pending:
                entry["pending"] = pending[node]
            if not meetings.keys().isdisjoint(outputs):
                entry["meets"] = [meetings.get(i) for i in outputs]
            entry |= {"fallback" if is_fallback else "op": op, "arguments": arguments}
            yield entry | ({"line": graph._lines[node]} if graph._lines[node] else {})


def to_text(plan: Plan) -> str:
    graph, mesh, names = plan.graph, plan.mesh, plan.graph._core.value_names()
    header = {
        "format": FORMAT,
        "version": VERSION,
        "model": graph._name,
        "mesh": list(zip(mesh.dim_names, mesh.shape, strict=True)),
        "ranks": None if mesh.process_ids == list(range(mesh.size)) else mesh.process_ids,
        "cluster": plan.cluster._to_fields(),
        "training": plan.training,
        "bound": plan._bound,
        "pins": dict(sorted(plan.pins.items())),
        "recomputed": plan.recomputed,
        "example": graph._example,
        "outputs": [(name, names[value.id]) for name, value in graph._outputs.items()],
    }
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}," for key, value in header.items()]
    body = ",\n".join(f"    {json.dumps(entry)}" for entry in _entries(plan))
    return "\n".join(["{", *lines, '  "graph": [', body, "  ]", "}", ""])
