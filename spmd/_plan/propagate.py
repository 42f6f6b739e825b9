from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from spmd import _core
from spmd._core import ProcessMesh, ShardingError
from spmd._graph import Graph
from spmd._plan.cluster import Cluster, as_cluster
from spmd._plan.plan import Plan
from spmd._text.files import Pathlike


def fit_pins(pins: Mapping[str, tuple[str | None, ...]], mesh: ProcessMesh) -> dict[str, Any]:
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


def checked_pins(
    caller: str, graph: Graph, mesh: ProcessMesh, pins: Mapping[str, Any] | None
) -> dict[str, Any]:
    """The caller's pins, over those that the graph's layers carry."""
    for name, value, kind in (("graph", graph, Graph), ("mesh", mesh, ProcessMesh)):
        if not isinstance(value, kind):
            raise TypeError(
                f"{caller}: {name} must be a {kind.__name__}, got {type(value).__name__}."
            )
    if not isinstance(pins, Mapping | None):
        raise TypeError(
            f'{caller}: pins must be a dict such as {{"x": "[dp, _]"}}, got {type(pins).__name__}.'
        )
    return {**graph._layer_pins, **(pins or {})}


def propagate(
    graph: Graph,
    mesh: ProcessMesh,
    pins: Mapping[str, Any] | None = None,
    training: bool = False,
    *,
    cluster: Cluster | Pathlike = "h100",
) -> Plan:
    """Lays out every tensor of `graph`, starting from the layouts in `pins`.

    A key names an input, a parameter, a node or an output: exactly, or as a glob whose `*` crosses
    dots. With `pins=None`, a built-in model uses its own. `training` adds the backward pass,
    which starts from the output named `loss`, or the only output. `cluster` only prices the plan.
    """
    given = checked_pins("propagate", graph, mesh, pins)
    if pins is None:
        given = fit_pins(graph._default_pins, mesh) | given
    core = _core.propagate(graph._core, mesh, list(given.items()), bool(training))
    return Plan(graph, mesh, core, as_cluster(cluster), given)
