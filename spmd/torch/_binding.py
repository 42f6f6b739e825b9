"""Checks that a plan suits a module and a device mesh, on every rank, before any collective."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import _pytree as pytree

from spmd._core import ShardingError
from spmd._plan.plan import Plan
from spmd.torch import _example
from spmd.torch._capture import capture
from spmd.torch._module import match_tensors, modes_of, state_of

_ROUNDS = itertools.count()


def _example_arguments(plan: Plan, device: torch.device) -> Any:
    if plan.graph._origin is not None:
        return pytree.tree_map_only(
            torch.Tensor,
            lambda t: torch.zeros_like(t, device=device).requires_grad_(t.requires_grad),
            plan.graph._origin.example,
        )
    if plan.graph._example is None:
        raise ShardingError(
            "the plan does not say how to call the module: it is for a built-in or traced graph, "
            "or was stored with arguments that JSON cannot hold. "
            "Plan a graph from spmd.torch.capture."
        )
    return _example.decode(plan.graph._example, device)


def _check(module: torch.nn.Module, plan: Plan, device_mesh: Any) -> Plan:
    mesh, names = plan.mesh, device_mesh.mesh_dim_names
    ranks = device_mesh.mesh.flatten().tolist()
    same_names = names is None or list(names) == mesh.dim_names
    if list(device_mesh.shape) != mesh.shape or not same_names or ranks != mesh.process_ids:
        raise ShardingError(
            f"the plan is for mesh {mesh}, but the device mesh has the axes {names}, "
            f"the shape {list(device_mesh.shape)} and the ranks {ranks[:16]}."
        )
    state, origin = state_of(module), plan.graph._origin
    device = next((t.device for t in state.values()), torch.device("cpu"))
    is_same = origin is not None and origin.module() is module and origin.modes == modes_of(module)
    arguments = None if is_same else _example_arguments(plan, device)
    match_tensors("the module", "parameter", plan.graph._sources["parameter"], state)
    if arguments is not None:
        plan = plan._on(capture(module, *arguments))
    if any(constant.is_meta for constant in plan.graph._constants.values()):
        raise ShardingError(
            "the module holds a tensor on the meta device that is neither a parameter nor a buffer."
        )
    return plan


def _agree(ranks: Sequence[int], problem: str | None, fingerprint: str) -> int:
    """Shares each rank's verdict through the store, which is no collective, and returns a seed."""
    store, key = dist.distributed_c10d._get_default_store(), f"spmd/{next(_ROUNDS)}"
    store.set(f"{key}/{dist.get_rank()}", json.dumps([problem, fingerprint, torch.initial_seed()]))
    verdicts = {rank: json.loads(store.get(f"{key}/{rank}")) for rank in ranks}
    if problem is not None:
        raise ShardingError(f"parallelize: {problem}")
    for rank, (theirs, _, _) in verdicts.items():
        if theirs is not None:
            raise ShardingError(f"parallelize: on rank {rank}, {theirs}")
    for rank, (_, theirs, _) in verdicts.items():
        if theirs != fingerprint:
            raise ShardingError(f"parallelize: rank {rank} has another plan than this rank.")
    return int(verdicts[ranks[0]][2])


def bind(module: torch.nn.Module, plan: Plan, device_mesh: Any) -> tuple[Plan, int]:
    """The plan on this module's own graph, and a seed that all ranks share."""
    problem = None
    try:
        plan = _check(module, plan, device_mesh)
    except ShardingError as error:
        problem = str(error)
    summary = repr([(name, plan[name]) for name in plan] + plan.collectives)
    fingerprint = hashlib.sha256(summary.encode()).hexdigest()
    return plan, _agree(device_mesh.mesh.flatten().tolist(), problem, fingerprint)
