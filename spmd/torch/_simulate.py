from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from spmd._core import ShardingError, Value
from spmd._plan.plan import Plan
from spmd._runtime import shards
from spmd._runtime.execute import run_plan
from spmd._runtime.torch_arrays import TorchArrays
from spmd._tree import signature_of
from spmd.torch._capture import capture
from spmd.torch._module import match_tensors, modes_of, named_arguments, state_of

_XP = TorchArrays()


def _recaptured(plan: Plan, module: torch.nn.Module, args: Any, kwargs: Any) -> Plan:
    """Another module, or the same in another mode, may do other things with the same weights."""
    graph = capture(module, args, kwargs)
    try:
        return plan._on(graph)
    except ShardingError as error:
        raise ShardingError(
            f"simulate: {error} Capture this module, in this mode and with these arguments, "
            "and plan again."
        ) from None


def simulate(module: torch.nn.Module, plan: Plan, /, *args: Any, **kwargs: Any) -> Any:
    """Runs `module(*args, **kwargs)` as the plan says, with all ranks in this process.

    Each rank runs its own kernels on its own shards, and data moves only through the plan's
    collectives. Whole tensors go in and come out. Buffers are updated as by a call; the arguments
    are never written to, and no gradients are kept.
    """
    if not isinstance(module, torch.nn.Module) or not isinstance(plan, Plan):
        kinds = f"{type(module).__name__} and {type(plan).__name__}"
        raise TypeError(f"simulate takes a torch.nn.Module and a Plan, got {kinds}.")
    graph, origin = plan.graph, plan.graph._origin
    if origin is None and graph._example is None:
        raise ShardingError("simulate needs a plan for a graph from spmd.torch.capture.")

    arguments, state = named_arguments(signature_of(module.forward), args, kwargs), state_of(module)
    inputs = {name: a for name, a in arguments.items() if isinstance(a, torch.Tensor)}
    settings = {name: a for name, a in arguments.items() if name not in inputs}
    sources = match_tensors("simulate", "input", graph._sources["input"], inputs)
    sources |= match_tensors("simulate", "parameter", graph._sources["parameter"], state)
    if (
        origin is None
        or origin.module() is not module
        or (origin.modes, origin.settings) != (modes_of(module), settings)
        or any(constant.is_meta for constant in graph._constants.values())
    ):
        plan = _recaptured(plan, module, args, kwargs)
        graph, origin = plan.graph, plan.graph._origin
    sources |= graph._constants
    for value, tensor in sources.items():
        if tensor.is_meta:
            name = graph._core.value_names()[value]
            raise ShardingError(f'simulate needs values, but "{name}" is on the meta device.')

    rng = np.random.default_rng(0)
    wanted = {v.id for v in (*origin.results, *origin.updates.values()) if isinstance(v, Value)}
    with torch.no_grad():
        local = {
            value: shards.split_randomly(_XP, tensor.detach().cpu(), plan._core.spec(value), rng)
            for value, tensor in sources.items()
        }
        results = run_plan(_XP, plan._core, graph._calls, local, wanted)
        whole = {v: shards.join(_XP, result, plan._core.spec(v)) for v, result in results.items()}
        for name, value in origin.updates.items():
            state[name].copy_(whole[value.id])
    flat = [whole[r.id] if isinstance(r, Value) else r for r in origin.results]
    return pytree.tree_unflatten(flat, origin.structure)
