from __future__ import annotations

from typing import Any

import numpy as np
import torch

from spmd._core import ShardingError
from spmd._plan.plan import Plan
from spmd._runtime import shards
from spmd._runtime.execute import run_plan
from spmd._runtime.torch_arrays import TorchArrays
from spmd._tree import signature_of
from spmd.torch._capture.build import build_graph
from spmd.torch._capture.origin import CallMode
from spmd.torch._exported import as_module
from spmd.torch._faults import refuse
from spmd.torch._module import match_tensors, split_arguments, state_of
from spmd.torch._transfer import transfer

_XP = TorchArrays()


def _for_this_call(plan: Plan, module: Any, args: Any, kwargs: Any, device_type: str) -> Plan:
    """Another module, or the same in another mode, may do other things with the same weights."""
    origin, mode = plan.graph._origin, CallMode.current(device_type)
    _, settings = split_arguments(signature_of(module.forward), args, kwargs)
    is_same = origin is not None and origin.describes(module) and origin.settings == settings
    is_whole = not any(constant.is_meta for constant in plan.graph._constants.values())
    is_current = is_same and is_whole and origin.suits(mode)
    graph = plan.graph if is_current else build_graph(module, args, kwargs, mode.records_gradients)
    refuse(graph._origin.faults, trains=False)
    try:
        return transfer(plan, graph, trains=False, may_differ=is_same)
    except ShardingError as error:
        raise ShardingError(
            f"{error} Capture this module, in this mode and with these arguments, and plan again."
        ) from None


def simulate(
    module: torch.nn.Module | torch.export.ExportedProgram, plan: Plan, /, *args: Any, **kwargs: Any
) -> Any:
    """Runs `module(*args, **kwargs)` as the plan says, with all ranks in this process.

    Each rank runs its own kernels on its own shards, and data moves only through the plan's
    collectives. Whole tensors go in and come out. Buffers and parameters are updated as by a call;
    the arguments are never written to, and no gradients are kept.
    """
    module = as_module(module)
    if not isinstance(module, torch.nn.Module) or not isinstance(plan, Plan):
        kinds = f"{type(module).__name__} and {type(plan).__name__}"
        raise TypeError(f"simulate takes a torch.nn.Module and a Plan, got {kinds}.")
    if plan.graph._origin is None and plan.graph._example is None:
        raise ShardingError("simulate needs a plan for a graph from spmd.torch.capture.")

    (inputs, _), state = (
        split_arguments(signature_of(module.forward), args, kwargs),
        state_of(module),
    )

    def match(plan: Plan) -> dict[int, torch.Tensor]:
        given = match_tensors("simulate", "input", plan.graph._sources["input"], inputs)
        return given | match_tensors(
            "simulate", "parameter", plan.graph._sources["parameter"], state
        )

    device_type = next((tensor.device.type for tensor in match(plan).values()), "cpu")
    try:
        plan = _for_this_call(plan, module, args, kwargs, device_type)
        graph, origin, tensors = plan.graph, plan.graph._origin, match(plan)
        origin.check_writes(tensors)
    except ShardingError as error:
        raise ShardingError(f"simulate: {error}") from None
    sources = tensors | graph._constants
    for value, tensor in sources.items():
        if tensor.is_meta:
            name = graph._core.value_names()[value]
            raise ShardingError(f'simulate needs values, but "{name}" is on the meta device.')

    rng = np.random.default_rng(0)
    wanted = {value.id for value in (*origin.outputs, *origin.updates.values())}
    with torch.no_grad(), torch._C._DisableAutocast():  # The graph has autocast's casts in it.
        local = {
            value: shards.split_randomly(_XP, tensor.detach().cpu(), plan._core.spec(value), rng)
            for value, tensor in sources.items()
        }
        results = run_plan(_XP, plan._core, graph._calls, local, wanted)
        whole = {v: shards.join(_XP, result, plan._core.spec(v)) for v, result in results.items()}
        for value, new in origin.updates.items():
            if graph._core.kind(value) == "parameter":
                tensors[value].copy_(whole[new.id])
    return origin.filled(whole)
