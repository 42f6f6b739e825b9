from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from spmd._core import DistTensorSpec, ShardingError, Value
from spmd._plan.plan import Plan
from spmd._runtime.shards import Block
from spmd.torch._binding import bind
from spmd.torch._exchange import Groups, follow, route
from spmd.torch._executor import Execution
from spmd.torch._mirror import mirror
from spmd.torch._module import match_tensors, modes_of, named_arguments, state_of
from spmd.torch._placements import in_mesh_order, spec_of_dtensor
from spmd.torch._program import Program
from spmd.torch._wrapper import Wrapper


class _Step(torch.autograd.Function):  # type: ignore[misc]
    """The whole plan, as one node of the caller's autograd graph."""

    @staticmethod
    def forward(
        ctx: Any, owner: ParallelModule, ids: list[int], records: bool, *tensors: Any
    ) -> Any:
        ctx.set_materialize_grads(False)
        ctx.owner, ctx.ids = owner, ids
        ctx.dtensors = [t if isinstance(t, DTensor) else None for t in tensors]
        with owner._on_device():
            sources = {i: owner._source(i, t) for i, t in zip(ids, tensors, strict=True)}
            sources |= owner._constants
            ctx.execution = Execution(owner._program, sources, owner._seeds, records)
            results = ctx.execution.forward(owner._wanted)
            updates = results[len(owner._outputs) :]
            for (buffer, made), new in zip(owner._updated, updates, strict=True):
                local = follow(route(owner._groups, made, owner._specs[buffer]), new)
                stored = owner._wrappers[buffer](local)._local_tensor
                tensors[ids.index(buffer)]._local_tensor.data.copy_(stored)
        return tuple(wrap(r) for wrap, r in zip(owner._outputs.values(), results, strict=False))

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *gradients: Any) -> Any:
        owner, execution, ctx.execution = ctx.owner, ctx.execution, None
        given = {v: g for v, g in zip(owner._outputs, gradients, strict=True) if g is not None}
        if list(given) != [owner._loss]:
            raise ShardingError(
                "this plan's backward pass starts from the output named loss, or the only output. "
                "Compute the whole loss inside the module, and capture that."
            )
        if execution is None:
            raise ShardingError("backward has run already for this call; call the module again.")
        [(loss, seed)] = given.items()
        with owner._on_device():
            local = execution.backward(owner._localize(seed, owner._outputs[loss].spec._reduced))
            pairs = zip(ctx.ids, ctx.dtensors, strict=True)
            found = [owner._gradient(i, local[i], k) if i in local else None for i, k in pairs]
        return None, None, None, *found


class ParallelModule(torch.nn.Module):  # type: ignore[misc]
    """Holds a module's state as DTensors under the old names, and runs a plan in its place."""

    def __init__(self, module: torch.nn.Module, plan: Plan, device_mesh: Any, seed: int) -> None:
        super().__init__()
        graph = plan.graph
        self._graph, self._mesh, self._device_mesh = graph, plan.mesh, device_mesh
        self._signature = graph._origin.signature
        self._device = torch.device(device_mesh.device_type)
        if self._device.type != "cpu":
            self._device = torch.device(
                self._device.type, torch.get_device_module(self._device).current_device()
            )
        self._groups = Groups(plan.mesh, device_mesh)
        sources = [*graph._sources["input"].values(), *graph._sources["parameter"].values()]
        self._specs = {i: plan._core.spec(i) for i in (*(v.id for v in sources), *graph._constants)}
        self._outputs = {v.id: Wrapper(n, plan[n], self._groups) for n, v in graph._outputs.items()}
        parameters, updates = graph._sources["parameter"], graph._origin.updates
        self._updated = [(parameters[n].id, plan._core.spec(v.id)) for n, v in updates.items()]
        self._wanted = [*self._outputs, *(value.id for value in updates.values())]
        self._wrappers = {v.id: Wrapper(n, plan[n], self._groups) for n, v in parameters.items()}
        self._program = Program(plan._core, graph._calls, self._groups, self._wanted)
        self._loss, self._seeds = plan._core.loss, torch.Generator().manual_seed(seed)
        with self._on_device():
            self._constants = {
                i: self._localize(t, self._specs[i]) for i, t in graph._constants.items()
            }
            mirror(module, self, self._distribute)
        self._modes = modes_of(self)
        self._register_state_dict_hook(ParallelModule._unstride)
        self.register_load_state_dict_pre_hook(ParallelModule._restride)

    def _on_device(self) -> Any:
        return contextlib.nullcontext() if self._device.type == "cpu" else self._device

    def _distribute(self, name: str, tensor: torch.Tensor) -> Any:
        value = self._graph._sources["parameter"][name].id
        spec = self._specs[value]
        if tensor.is_meta:  # Until a checkpoint is loaded, using it gives NaN.
            fill = torch.nan if tensor.is_floating_point() else 0
            local = torch.full(spec.local_shape(self._groups.rank), fill, dtype=tensor.dtype)
        else:
            local = self._localize(tensor, spec).clone(memory_format=torch.contiguous_format)
        result = self._wrappers[value](local)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        return torch.nn.Parameter(result, tensor.requires_grad) if is_parameter else result

    def _source(self, value: int, tensor: Any) -> torch.Tensor:
        if value in self._wrappers and self._wrappers[value].holds(tensor):
            return tensor._local_tensor.detach()
        return self._localize(tensor, self._specs[value])

    def _localize(self, tensor: Any, spec: DistTensorSpec) -> torch.Tensor:
        """This rank's shard in `spec`, of a whole tensor or a DTensor."""
        if not isinstance(tensor, DTensor):
            local = Block(spec, self._groups.rank).take_from(tensor.detach()).to(self._device)
            return (
                follow(route(self._groups, spec._reduced, spec), local) if spec.partial else local
            )
        if tensor.device_mesh != self._device_mesh:
            raise ShardingError(f"a DTensor is on {tensor.device_mesh}, not {self._device_mesh}.")
        local = tensor._local_tensor.detach()
        return follow(route(self._groups, spec_of_dtensor(tensor, self._mesh), spec), local)

    def _gradient(self, value: int, local: torch.Tensor, like: Any) -> Any:
        """The gradient, in the form that the tensor was passed in."""
        spec = self._specs[value]._reduced
        if value in self._wrappers and not self._specs[value].partial:
            return self._wrappers[value](local)
        if like is None:
            return follow(route(self._groups, spec, spec._placed(self._mesh, None)), local)
        target = spec_of_dtensor(like, self._mesh)._reduced
        return Wrapper("a gradient", target, self._groups)(
            follow(route(self._groups, spec, target), local)
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        graph = self._graph
        arguments = named_arguments(self._signature, args, kwargs)
        inputs = {name: a for name, a in arguments.items() if isinstance(a, torch.Tensor)}
        tensors = match_tensors("parallelize", "input", graph._sources["input"], inputs)
        settings = {name: a for name, a in arguments.items() if name not in inputs}
        if settings != graph._origin.settings:
            raise ShardingError(
                f"parallelize: the plan was made with the arguments {graph._origin.settings}, "
                f"got {settings}."
            )
        if modes_of(self) != self._modes:
            raise ShardingError(
                "parallelize: train() or eval() has changed the mode since capture; capture again."
            )
        state = state_of(self)
        tensors |= {value.id: state[name] for name, value in graph._sources["parameter"].items()}

        trains = self._loss is not None and torch.is_grad_enabled()
        for value, tensor in tensors.items() if trains else ():
            if tensor.requires_grad and value not in graph._trainable:
                name = graph._core.value_names()[value]
                raise ShardingError(
                    f'parallelize: "{name}" requires a gradient, but did not at capture.'
                )
        with torch.set_grad_enabled(trains):
            results = _Step.apply(self, list(tensors), trains, *tensors.values())
        outputs = dict(zip(self._outputs, results, strict=True))
        flat = [outputs[r.id] if isinstance(r, Value) else r for r in graph._origin.results]
        return pytree.tree_unflatten(flat, graph._origin.structure)

    def _saved(self, state: Mapping[str, Any], prefix: str) -> list[tuple[str, int]]:
        names = self._graph._sources["parameter"].items()
        return [(prefix + name, value.id) for name, value in names if prefix + name in state]

    def _unstride(self, state: dict[str, Any], prefix: str, _: Any) -> None:
        """torch.distributed.checkpoint needs each rank to hold one block."""
        for key, value in self._saved(state, prefix):
            spec = self._specs[value]
            if any(len(runs) > 1 for runs in spec._runs(self._groups.rank)):
                plain = in_mesh_order(spec)
                state[key] = Wrapper(key, plain, self._groups)(self._localize(state[key], plain))

    def _restride(self, state: dict[str, Any], prefix: str, *_: Any) -> None:
        for key, value in self._saved(state, prefix):
            if list(state[key].shape) == self._specs[value].shape:
                state[key] = self._wrappers[value](self._localize(state[key], self._specs[value]))


def parallelize(module: torch.nn.Module, plan: Plan, device_mesh: Any) -> torch.nn.Module:
    """A module that runs `plan` on torch.distributed. All ranks call it, with the same weights.

    The result's parameters are DTensors under their old names; `module` is left as it was. It takes
    whole tensors or DTensors, and returns DTensors. To train, make the plan with `training=True`.
    From a module on the meta device, load a checkpoint before the first call.
    """
    expected = ((module, torch.nn.Module), (plan, Plan), (device_mesh, DeviceMesh))
    if not all(isinstance(value, kind) for value, kind in expected):
        kinds = ", ".join(type(value).__name__ for value, _ in expected)
        raise TypeError(
            f"parallelize takes a torch.nn.Module, a Plan and a DeviceMesh, got {kinds}."
        )
    plan, seed = bind(module, plan, device_mesh)
    return ParallelModule(module, plan, device_mesh, seed)
