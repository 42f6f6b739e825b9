"""Reads a plan file. Nodes are checked against their rules, so no edit can make one wrong."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from spmd import _core
from spmd._core import ProcessMesh, ShardingError, UnknownOpError, Value, make_mesh
from spmd._graph import Graph
from spmd._plan.cluster import Cluster
from spmd._plan.writer import FORMAT, VERSION
from spmd._runtime.call import Call
from spmd._runtime.program import Training
from spmd._text import files
from spmd._text.names import unknown

MOST_MIB = 256
_REQUIRED = object()
_HEADER = (
    "format version model mesh ranks cluster training bound pins recomputed example outputs graph"
)
_SOURCE = "input parameter constant spec keys trains kept meets"
_NODE = "node specs takes makes pending meets op fallback arguments line"


def _field(entry: Mapping[str, Any], key: str, kind: Any, default: Any = _REQUIRED) -> Any:
    value = entry.get(key)
    if value is None and default is not _REQUIRED:
        return default
    return _checked(key, value, kind)


def _checked(key: str, value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise ShardingError(
            f'"{key}" is missing.' if value is None else f'"{key}" cannot be {value!r:.60}.'
        )
    if isinstance(value, str):
        value.encode()  # JSON can spell half of a character.
    return value


def _check_keys(entry: Any, known: str) -> None:
    if not isinstance(entry, dict):
        raise ShardingError(f"expected an object, got {entry!r:.60}.")
    for key in sorted(entry.keys() - set(known.split())):
        raise unknown("field", key, known.split())


def _no_kernel(*_: Any, **__: Any) -> NoReturn:
    raise ShardingError("a plan file holds no kernels.")


class _Builder:
    def __init__(self, mesh: ProcessMesh) -> None:
        self.graph, self.mesh = Graph(), mesh
        self.layouts: list[Any] = []
        self.operands: list[Any] = []
        self.training = Training([], [], {}, {})

    def value(self, name: str) -> Value:
        return self.graph._core.value(self.graph._core.get(name)[0])

    def _argument(self, value: Any, is_item: bool = False) -> Any:
        if isinstance(value, list) and not is_item:
            return [self._argument(item, True) for item in value]
        if not isinstance(value, dict):
            return value
        _check_keys(value, "tensor float complex")
        if "tensor" in value:
            return self.value(value["tensor"])
        return (
            float(_field(value, "float", str))
            if "float" in value
            else complex(_field(value, "complex", str))
        )

    def add(self, entry: Any) -> None:
        is_node = isinstance(entry, dict) and "node" in entry
        _check_keys(entry, _NODE if is_node else _SOURCE)
        (self._add_node if is_node else self._add_source)(entry)

    def _add_source(self, entry: dict[str, Any]) -> None:
        graph = self.graph
        kind = next((k for k in ("input", "constant") if k in entry), "parameter")
        name, spec = _field(entry, kind, str), self.mesh.spec(_field(entry, "spec", str))
        trains = _field(entry, "trains", bool, False)
        value = graph._core.add_source(name, spec, kind, trains)
        keys = [] if kind == "constant" else _field(entry, "keys", list, [name])
        for position, key in enumerate(keys):
            graph._sources[kind][_checked("keys", key, str)] = value
            if position:
                graph._core.add_alias(key, value)
        if trains:
            graph._trainable.add(value.id)
        if _field(entry, "kept", bool, False):
            self.training.kept.append(value.id)
        if meeting := _field(entry, "meets", str, None):
            self.training.meetings[value.id] = meeting
        self.layouts.append(spec.layout)

    def _add_node(self, entry: dict[str, Any]) -> None:
        name, line = _field(entry, "node", str), _field(entry, "line", str, None)
        specs = [self.mesh.spec(text) for text in _field(entry, "specs", list)]
        arguments = {k: self._argument(v) for k, v in _field(entry, "arguments", dict).items()}
        if "fallback" in entry:
            tensors = _field(arguments, "inputs", list, [])
            if not all(isinstance(tensor, Value) for tensor in tensors):
                raise ShardingError("the inputs of a fallback must be tensors.")
            call = Call(_no_kernel, [tensors], {})
            outputs = self.graph._add_fallback(
                name, _field(entry, "fallback", str), call, specs, line
            )
        else:
            outputs = self.graph._add_node(
                name, _field(entry, "op", str), Call(_no_kernel, (), arguments), specs, line
            )
        layouts = [spec.layout for spec in specs]
        if "pending" in entry:
            self.training.pending[len(self.operands)] = _field(entry, "pending", list)
        meetings = zip(outputs, _field(entry, "meets", list, []), strict=False)
        self.training.meetings.update((v.id, text) for v, text in meetings if text is not None)
        self.layouts += layouts
        self.operands.append((_field(entry, "takes", list), _field(entry, "makes", list, layouts)))


def _upgraded(data: dict[str, Any]) -> dict[str, Any]:
    """The same plan in the current format."""
    if data["version"] == 1:  # It has these as objects, whose order not all JSON tools keep.
        data |= {key: [*map(list, _field(data, key, dict).items())] for key in ("mesh", "outputs")}
    return data


def _pairs(data: dict[str, Any], key: str) -> dict[str, Any]:
    pairs = {}
    for pair in _field(data, key, list):
        if not isinstance(pair, list) or len(pair) != 2 or _checked(key, pair[0], str) in pairs:
            raise ShardingError(f'"{key}" must give each name once, with its value: {pair!r:.60}.')
        pairs[pair[0]] = pair[1]
    return pairs


def _build(data: dict[str, Any]) -> tuple[Any, ...]:
    _check_keys(data, _HEADER)
    mesh = make_mesh(**_pairs(data, "mesh"))
    if ranks := _field(data, "ranks", list, None):
        mesh = ProcessMesh(np.reshape(ranks, mesh.shape).tolist(), mesh.dim_names)
    builder = _Builder(mesh)
    for number, entry in enumerate(_field(data, "graph", list), 1):
        try:
            builder.add(entry)
        except UnknownOpError as error:
            raise ShardingError(f"{error} If it is a custom op, register its rule first.") from None
        except (ValueError, TypeError) as error:
            raise ShardingError(f"entry {number} of the graph: {error}") from None

    graph = builder.graph
    graph._name, graph._example = _field(data, "model", str), data.get("example")
    for name, tensor in _pairs(data, "outputs").items():
        value = builder.value(tensor)
        graph._outputs[graph._core.add_output(name, value)] = value
    builder.training.recomputed.extend(_field(data, "recomputed", list))
    training = builder.training if _field(data, "training", bool) else None
    core = _core.restore(graph._core, mesh, builder.layouts, builder.operands, training)
    bound = _field(data, "bound", float | int, None)
    if bound is not None and not 0 <= bound < math.inf:
        raise ShardingError(f'"bound" cannot be {bound}.')
    pins = {key: mesh._layout(layout) for key, layout in _field(data, "pins", dict).items()}
    for key in pins:
        graph._core.matches(key)
    cluster = Cluster._from_fields(_field(data, "cluster", dict))
    return graph, mesh, core, cluster, pins, None if bound is None else float(bound)


def from_text(path: files.Pathlike, text: str) -> tuple[Any, ...]:
    """The arguments of a `Plan`."""
    data = files.parse_json(path, text)
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ShardingError(
            f"{path} is not a plan file; `spmd plan --out` and plan.save write those."
        )
    try:
        files.check_version(data.get("version"), VERSION)
        return _build(_upgraded(data))
    except (ValueError, TypeError, OverflowError) as error:
        raise ShardingError(f"cannot read the plan {path}: {error}") from None
