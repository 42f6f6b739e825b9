"""The planner's front: one mesh, or the best of several."""

from __future__ import annotations

import math
import numbers
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from spmd import _core
from spmd._core import ProcessMesh, ShardingError, make_mesh
from spmd._graph import Graph
from spmd._plan import costs, search
from spmd._plan.cluster import Cluster, as_cluster
from spmd._plan.contents import PlanContents
from spmd._plan.plan import Plan, contents_of
from spmd._plan.propagate import as_text, checked_pins, checked_training
from spmd._text.files import Pathlike
from spmd._text.units import check_size, format_bytes

MOST_DEVICES, _LARGEST_INNER_AXIS = 1 << 20, 64


class NoPlanFitsError(ShardingError):
    """No plan was found within the memory limit. `plan` is the one that takes least."""

    plan: Plan


def _meshes(devices: int, cluster: Cluster) -> list[ProcessMesh]:
    """An axis can do any job, so these differ only in how they group the devices.

    The one whose inner axis spans a node comes first, and so wins a tie.
    """
    check_size("the number of devices", devices, MOST_DEVICES)
    inner = [n for n in range(1, min(devices, _LARGEST_INNER_AXIS) + 1) if devices % n == 0]
    inner.sort(key=lambda n: abs(math.log(n / cluster.devices_per_node)))
    return [make_mesh(dp=devices // n, tp=n) for n in inner if n < devices or n <= 8]


def _refusal(plan: Plan) -> NoPlanFitsError:
    parts = sorted(plan.memory_parts.items(), key=lambda part: -part[1])
    error = NoPlanFitsError(
        f"no plan fits {format_bytes(plan.cluster.memory)} on each device of mesh {plan.mesh}. The "
        f"least memory found is {format_bytes(plan.memory)} ({plan.memory} bytes): "
        f"{', '.join(f'{name} {format_bytes(size)}' for name, size in parts if size)}. "
        f"Use more devices or memory, {'fewer pins, ' if plan.pins else ''}"
        "or a smaller batch or sequence."
    )
    error.plan = plan
    return error


def _or_a_recipe(plan: Plan, seconds: float) -> Plan:
    """Where buffers leave a wide gap, a narrower search may do better."""
    if plan.pins or (plan.gap or 0) <= _core.FAIR_GAP or seconds <= 0:
        return plan
    contents = contents_of(plan)
    cores = search.recipe_plans(contents, seconds)
    others = (Plan(replace(contents, core=core)) for core in cores.values())
    best = min([plan, *(other for other in others if other.fits)], key=lambda each: each.time)
    best.recipes = [costs.measure(name, core, plan.cluster) for name, core in cores.items()]
    return best


def optimize(
    graph: Graph,
    mesh: ProcessMesh | int,
    cluster: Cluster | Pathlike = "h100",
    memory: float | str | None = None,
    training: bool | Sequence[str] = True,
    pins: Mapping[str, Any] | None = None,
    *,
    time_limit: float = search.TIME_LIMIT,
    stack: str | None = None,
) -> Plan:
    """Chooses every layout so that a step takes least time within `memory` bytes a device.

    `memory` defaults to the cluster's. Given a number of devices for `mesh`, it chooses the mesh
    too, with the axes `dp` and `tp`, and ranks the candidates in `plan.meshes`. After `time_limit`
    seconds it stops at the first plan that fits. `training` is as for `propagate`.
    `stack="jax"` chooses only among what `spmd.jax.parallelize` can run.
    """
    if stack not in (None, "spmd", "jax"):
        raise ShardingError(f'optimize: stack must be "spmd", "jax" or None, got {stack!r:.60}.')
    limited = as_cluster(cluster) if memory is None else as_cluster(cluster).replace(memory=memory)
    is_count = isinstance(mesh, numbers.Integral) and not isinstance(mesh, bool)
    meshes: list[Any] = _meshes(int(mesh), limited) if is_count else [mesh]  # type: ignore[arg-type]
    given = checked_pins("optimize", graph, meshes[0], pins)
    outputs = checked_training("optimize", training)
    if not isinstance(time_limit, numbers.Real) or isinstance(time_limit, bool):
        raise TypeError(f"optimize: time_limit must be seconds, got {type(time_limit).__name__}.")
    if not time_limit >= 0:
        raise ShardingError(f"optimize: time_limit must not be negative, got {time_limit}.")
    deadline = time.monotonic() + time_limit

    def attempt(candidate: ProcessMesh, is_cancelled: search.IsCancelled) -> Plan | ShardingError:
        try:
            request = search.request(graph, candidate, limited, given, outputs, stack=stack)
            core, bound = request.optimize(max(0.0, deadline - time.monotonic()), is_cancelled)
        except ShardingError as error:  # A pin may suit only some of the meshes.
            return error
        texts = as_text(given, candidate)
        return Plan(PlanContents(graph, candidate, core, limited, texts, bound, stack))

    results = search.map_on_cores(attempt, meshes)
    plans = [result for result in results if isinstance(result, Plan)]
    if not plans:
        raise next(result for result in results if isinstance(result, ShardingError))
    plans.sort(key=lambda plan: (0, plan.time) if plan.fits else (1, plan.memory))
    if not plans[0].fits:
        raise _refusal(plans[0])
    plans[0] = _or_a_recipe(plans[0], deadline - time.monotonic())
    if is_count:
        plans[0].meshes = [costs.Alternative(str(p.mesh), p.time, p.memory, p.fits) for p in plans]
    return plans[0]
