"""Runs the core's planner, for a plan or for its alternatives."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from spmd import _core
from spmd._core import ProcessMesh
from spmd._graph import Graph, core_of
from spmd._plan.cluster import Cluster
from spmd._plan.contents import PlanContents

TIME_LIMIT = 60.0
IsCancelled = Callable[[], bool] | None
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_TENSOR_AXES = ("tp", "mp", "model", "tensor")


def request(
    graph: Graph,
    mesh: ProcessMesh,
    cluster: Cluster,
    pins: Mapping[str, Any],
    training: bool | list[str],
    recipe: tuple[Sequence[str], bool] | None = None,
    stack: str | None = None,
) -> _core.Request:
    core, items = core_of(graph), list(pins.items())
    made = _core.Request(core, mesh, items, cluster._native(), cluster.memory, training, recipe)
    made.is_for_xla = stack == "jax"
    return made


def map_on_cores(
    function: Callable[[_Item, IsCancelled], _Result], items: Sequence[_Item]
) -> list[_Result]:
    """Ctrl-C reaches only this thread, so the others are given a way to ask about it."""
    if len(items) == 1:
        return [function(items[0], None)]
    from concurrent.futures import ThreadPoolExecutor

    cancelled = threading.Event()
    with ThreadPoolExecutor(_core.core_count()) as pool:
        try:
            return list(pool.map(lambda item: function(item, cancelled.is_set), items))
        finally:
            cancelled.set()


def recipe_plans(plan: PlanContents, seconds: float = TIME_LIMIT) -> dict[str, _core.Plan]:
    """Each recipe at its best: the planner settles what it leaves open, such as recomputation."""
    mesh = plan.mesh
    axes = [name for name, size in zip(mesh.dim_names, mesh.shape, strict=True) if size > 1]
    tensor = [name for name in axes if name.lower() in _TENSOR_AXES] or axes[-1:]
    data = [name for name in axes if name not in tensor]
    known = {"data parallel": (axes, False), "FSDP": (axes, True)}
    if tensor:
        known["Megatron + sequence parallel"] = data, False
    if tensor and data:
        known["FSDP + tensor parallel"] = data, True

    def attempt(name: str, is_cancelled: IsCancelled) -> _core.Plan:
        outputs = plan.gradient_outputs
        narrowed = request(plan.graph, mesh, plan.cluster, {}, outputs, known[name], plan.stack)
        return narrowed.optimize(seconds, is_cancelled)[0]

    return dict(zip(known, map_on_cores(attempt, list(known)), strict=True))
