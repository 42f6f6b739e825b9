"""One call of a plan on this rank, as a single node of the caller's autograd graph."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from spmd._core import DistTensorSpec, ShardingError
from spmd._plan.plan import Plan
from spmd.torch._capture.origin import Origin
from spmd.torch._exchange import follow, route
from spmd.torch._executor import Execution
from spmd.torch._faults import Fault, calling_line
from spmd.torch._groups import Groups
from spmd.torch._program import Program
from spmd.torch._replicas import Replicas
from spmd.torch._wrapper import Wrapper, local_of, localize, spec_held


def _refusal(cause: str, remedy: str) -> ShardingError:
    return ShardingError(str(Fault(calling_line(), cause, remedy)))


class Step:
    """Runs one plan. Tensors go by the ids of their values in its graph."""

    def __init__(
        self,
        plan: Plan,
        groups: Groups,
        replicas: Replicas,
        parameters: Mapping[str, Wrapper],
        constant: Callable[[str, torch.Tensor], torch.Tensor],
    ) -> None:
        """`parameters` says how each is held, and `constant` gives all ranks the same constants."""
        graph, core = plan.graph, plan._core
        self.graph, self.groups, self.replicas, self.loss = graph, groups, replicas, core.loss
        self.origin: Origin = graph._origin
        sources = [*graph._sources["input"].values(), *graph._sources["parameter"].values()]
        self._specs = {value.id: core.spec(value.id) for value in sources}
        self._holders = {v.id: parameters[n] for n, v in graph._sources["parameter"].items()}
        # DTensor's item() gives one rank's term of a pending sum, so no number is left pending.
        self.outputs = {
            value.id: Wrapper(name, plan[name], groups, reduces=math.prod(plan[name].shape) == 1)
            for name, value in graph._outputs.items()
        }
        self._updates = {source: core.spec(new.id) for source, new in self.origin.updates.items()}
        self._wanted = [*self.outputs, *(new.id for new in self.origin.updates.values())]
        self._program = Program(core, graph._calls, groups, self._wanted)
        names = graph._core.value_names()
        self._constants = {
            value: localize(constant(names[value], tensor), core.spec(value), groups)
            for value, tensor in graph._constants.items()
        }
        # What backward reads, and so must not change before it, unless it reads a copy.
        rereads = self._specs if plan.recomputed else self._program.regathered
        self._copied_first = sorted(self._updates.keys() | self.origin.cloned)
        self.guarded = (self.origin.saved | set(rereads)) - set(self._copied_first)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """The graph has autocast's casts in it already."""
        device = self.groups.device
        with (
            torch._C._DisableAutocast(),
            contextlib.nullcontext() if device.type == "cpu" else device,
        ):
            yield

    def __call__(self, tensors: Mapping[int, Any], trains: bool) -> Any:
        # A plan with no backward must not pass for a constant in the caller's own graph.
        inputs = (tensors[value.id] for value in self.graph._sources["input"].values())
        is_tracked = trains or (torch.is_grad_enabled() and any(t.requires_grad for t in inputs))
        with torch.set_grad_enabled(is_tracked):
            results = _StepFunction.apply(self, list(tensors), trains, *tensors.values())
        return self.origin.filled(dict(zip(self.outputs, results, strict=False)))

    def forward(self, tensors: Mapping[int, Any], trains: bool) -> tuple[Execution, dict[int, Any]]:
        with self._running():
            sources = {value: self._source(value, tensor) for value, tensor in tensors.items()}
            sources |= {value: sources[value].clone() for value in self._copied_first}
            seed = self.replicas.draw_seed() if self._program.is_random else None
            execution = Execution(self._program, sources | self._constants, seed, trains)
            results = dict(zip(self._wanted, execution.forward(self._wanted), strict=True))
            self.replicas.finish_call()
            outputs = {
                value: wrap(
                    results[value].clone() if value in self.origin.copied else results[value]
                )
                for value, wrap in self.outputs.items()
            }
            for value, spec in self._updates.items():
                tensor, new = tensors[value], results[self.origin.updates[value].id]
                new = follow(route(self.groups, spec, spec_held(tensor, self.groups)), new)
                local_of(tensor).detach().copy_(new)
        return execution, outputs

    def backward(self, execution: Execution, seed: Any, forms: Mapping[int, Any]) -> dict[int, Any]:
        """The gradient of each source that autograd would give one.

        `forms` says, for each source that needs one, how it was passed: see `form_of`.
        """
        assert self.loss is not None
        with self._running():
            found = execution.backward(
                localize(seed, self.outputs[self.loss].spec._reduced, self.groups)
            )
            return {
                value: self._gradient(value, found.get(value), form)
                for value, form in forms.items()
                if value in self.origin.reached[self.loss]
            }

    def form_of(self, value: int, tensor: Any) -> DistTensorSpec | torch.device | None:
        """None if it is held as planned; else a DTensor's spec, or a whole tensor's device."""
        if not isinstance(tensor, DTensor):
            return tensor.device
        is_planned = value in self._holders and self._holders[value].holds(tensor)
        return None if is_planned else spec_held(tensor, self.groups)._reduced

    def _source(self, value: int, tensor: Any) -> torch.Tensor:
        holder, spec = self._holders.get(value), self._specs[value]
        if holder is not None and holder.holds(tensor) and not spec.partial:
            return tensor._local_tensor.detach()
        return localize(tensor, spec, self.groups)

    def _gradient(self, value: int, local: torch.Tensor | None, form: Any) -> Any:
        spec = self._specs[value]._reduced
        if local is None:  # Every element that the loss depended on was overwritten.
            dtype = getattr(torch, spec._long_dtype)
            local = torch.zeros(spec.local_shape(self.groups.rank), dtype=dtype)
        if form is None:
            return self._holders[value](local)
        if isinstance(form, torch.device):
            return follow(route(self.groups, spec, spec._placed(self.groups.mesh, None)), local).to(
                form
            )
        return Wrapper("a gradient", form, self.groups)(
            follow(route(self.groups, spec, form), local)
        )


class _StepFunction(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, step: Step, ids: list[int], trains: bool, *tensors: Any) -> Any:
        given = dict(zip(ids, tensors, strict=True))
        execution, outputs = step.forward(given, trains)
        ctx.step = step
        if not trains:
            return tuple(outputs.values())
        ctx.set_materialize_grads(False)
        ctx.ids, ctx.execution = ids, execution
        ctx.forms = {value: step.form_of(value, t) for value, t in given.items() if t.requires_grad}
        ctx.save_for_backward(
            *(t for value, t in (given | outputs).items() if value in step.guarded)
        )
        ctx.versions = [(t, t._version) for t in tensors if isinstance(t, DTensor)]
        ctx.mark_non_differentiable(*(t for v, t in outputs.items() if not step.origin.reached[v]))
        # As in PyTorch, they now depend on the parameters. Backward refuses a gradient into them.
        written = [given[value] for value in step.origin.tracked_writes]
        ctx.mark_dirty(*written)
        return *outputs.values(), *written

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        step = ctx.step
        if step.loss is None:
            raise _refusal(
                "a gradient has reached a plan that is not for training",
                "Make the plan with training=True, or detach its inputs",
            )
        given = {
            place: gradient for place, gradient in enumerate(gradients) if gradient is not None
        }
        if list(given) != [list(step.outputs).index(step.loss)]:
            raise _refusal(
                "this plan's backward pass starts from the output named loss, or the only output",
                "Compute the whole loss inside the module, and capture that",
            )
        if torch.is_grad_enabled():
            raise _refusal(
                "a plan's gradients cannot be differentiated again",
                "Leave out create_graph=True, and write the derivative that the loss needs into "
                "the module with tensor ops",
            )
        if ctx.execution is None:
            raise _refusal("backward has run already for this call", "Call the module again")
        _ = ctx.saved_tensors  # Autograd refuses if one of them has been written to.
        for tensor, version in ctx.versions:  # A write to a DTensor leaves its shard's version be.
            if tensor._version != version:
                torch.autograd.graph.increment_version(tensor._local_tensor)
        execution, ctx.execution, ctx.versions = ctx.execution, None, []
        found = step.backward(execution, *given.values(), ctx.forms)
        return None, None, None, *map(found.get, ctx.ids)
