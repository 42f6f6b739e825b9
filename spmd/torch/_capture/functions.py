"""Keeps the hand-written backward of a `torch.autograd.Function`.

Its forward is traced like any other code under `no_grad`. Its backward is traced into a graph of
its own, and one `custom_backward` op ties that graph to the forward's results.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import FunctionCtx, _SingleLevelFunction
from torch.fx import Node
from torch.utils.checkpoint import CheckpointFunction

from spmd.torch._capture.checkpoints import Checkpoints
from spmd.torch._capture.inner_autograd import InnerAutograd
from spmd.torch._capture.tape import Saving, Tape, is_grad_switch, storage_of
from spmd.torch._faults import Fault, calling_line, defining_line
from spmd.torch._module import map_tensors

IDENTITY = -1  # In place of a backward's number: gradients pass as they are.


@torch.library.custom_op("spmd::custom_backward", mutates_args=())  # type: ignore[untyped-decorator]
def _custom_backward(
    values: list[torch.Tensor], inputs: list[torch.Tensor], saved: list[torch.Tensor], backward: int
) -> list[torch.Tensor]:
    """Gives `values`. The numbered backward turns their gradients into those of `inputs`."""
    return [value.clone() for value in values]


_custom_backward.register_fake(lambda values, *_: [torch.empty_like(value) for value in values])
_custom_backward.register_autograd(lambda *_: None)  # Only fake tensors meet it, and in forward.
CUSTOM_BACKWARD = torch.ops.spmd.custom_backward.default


class Backward(NamedTuple):
    """Takes the values' gradients and then the saved tensors, and gives the inputs' gradients."""

    module: torch.fx.GraphModule
    example: list[torch.Tensor]
    line: str


class _Context(FunctionCtx):  # type: ignore[misc]
    def __init__(self, needs_input_grad: Sequence[bool]) -> None:
        self.needs_input_grad = tuple(needs_input_grad)
        self.to_save = self.dirty_tensors = self.non_differentiable = ()
        self.materialize_grads = True

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(self.to_save)


def _is_among(tensor: torch.Tensor, tensors: Sequence[Any]) -> bool:
    return any(tensor is other for other in tensors)


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


class Functions:
    """Each result goes by the number of its call, and its place among that call's results."""

    def __init__(
        self, tape: Tape, checkpoints: Checkpoints, unused_results: Collection[tuple[int, int]]
    ) -> None:
        """Backward is given None for the `unused_results`, if it has asked for that."""
        self._tape, self._unused, self._calls = tape, unused_results, 0
        self._checkpoints = checkpoints
        # Those for which it has asked, each as the edge by which autograd would reach it.
        self.optional_results: dict[tuple[int, int], tuple[Any, int]] = {}
        self.reentrant_line: str | None = None  # Of a reentrant checkpoint, if there is one.
        self.backwards: list[Backward] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Steps in below `Function.apply`, which callers may have looked up long ago."""
        thread = threading.get_ident()

        def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
            tape = self._tape
            if tape.is_in_op or tape.in_backward or threading.get_ident() != thread:
                base: Any = super(_SingleLevelFunction, function)
                return base.apply(*args, **kwargs)
            if function is CheckpointFunction:
                return self._checkpoint(*args)
            return self._apply(function, args, kwargs)

        _SingleLevelFunction.apply = classmethod(apply)
        try:
            yield
        finally:
            del _SingleLevelFunction.apply

    def _checkpoint(self, run: Any, _: bool, *args: Any) -> Any:
        """A reentrant checkpoint passes gradients only if an argument takes one, and only from the
        tensors that it returns directly."""
        self.reentrant_line = calling_line()
        takes_gradient = any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args)
        records = takes_gradient and torch.is_grad_enabled()
        with self._checkpoints.region() if records else torch.no_grad():
            result = run(*args)
        outputs = tuple(
            out if isinstance(out, torch.Tensor) else map_tensors(torch.Tensor.detach, out)
            for out in _as_tuple(result)
        )
        return outputs if isinstance(result, tuple) else outputs[0]

    def _apply(self, function: Any, args: Sequence[Any], kwargs: Any) -> Any:
        records = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        needs = [isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args]
        ctx, call = _Context(needs), self._calls
        self._calls += 1
        with torch.no_grad():
            if function.setup_context is _SingleLevelFunction.setup_context:
                result = function.forward(ctx, *args, **kwargs)
            else:
                result = function.forward(*args, **kwargs)
                function.setup_context(ctx, args, result)

        outputs = list(_as_tuple(result))
        places = [
            place
            for place, out in enumerate(outputs)
            if records
            and any(needs)
            and isinstance(out, torch.Tensor)
            and (out.is_floating_point() or out.is_complex())
            and not _is_among(out, ctx.non_differentiable)
            and (call, place) not in self._unused
        ]
        tied = self._tie(function, ctx, args, outputs, places) if places else {}
        if not ctx.materialize_grads and len(tied) > 1:
            self.optional_results |= {(call, p): (t.grad_fn, t.output_nr) for p, t in tied.items()}
        for place, out in enumerate(outputs):
            if isinstance(out, torch.Tensor) and _is_among(out, ctx.dirty_tensors):
                outputs[place] = out.copy_(tied[place]) if place in tied else out
            elif isinstance(out, torch.Tensor):
                outputs[place] = tied.get(place, out.detach() if out.requires_grad else out)
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]

    def _tie(
        self,
        function: Any,
        ctx: _Context,
        args: Sequence[Any],
        outputs: list[Any],
        places: list[int],
    ) -> dict[int, torch.Tensor]:
        """The outputs at `places`, now with the function's backward."""
        tape, line = self._tape, defining_line(function.backward)
        with tape.aside() as (nodes, writes), torch.no_grad():
            incoming = {place: torch.empty_like(outputs[place]) for place in places}
            given = [tape.node_of(gradient) for gradient in incoming.values()]
            gradients = self._run_backward(function, ctx, args, outputs, incoming)
            results = [tape.node_of(gradient.clone()) for gradient in gradients.values()]
        for write in writes:
            if (owner := tape.lineage(write.target)[-1]) in tape.sources:
                cause = f'{function.__name__}.backward writes to "{tape.sources[owner][0]}"'
                tape.faults.append(Fault(write.line, cause, "Write to it in forward", True))

        module, saved = self._extract(nodes, given, results)
        values = [outputs[p].detach() if outputs[p].requires_grad else outputs[p] for p in places]
        if not gradients:
            return dict(zip(places, values, strict=True))
        example = [node.meta["val"] for node in (*given, *saved)]
        self.backwards.append(Backward(module, example, line))
        tied = CUSTOM_BACKWARD(values, [args[i] for i in gradients], [], len(self.backwards) - 1)
        call = tape.node_of(tied[0]).args[0]
        call.update_arg(2, [tape.detached(n, call) if tape.carries(n) else n for n in saved])
        guarded = {storage_of(t) for t in ctx.saved_tensors if t is not None}
        read = {tape.storages[node] for node in saved if node in tape.storages}
        unguarded = read - guarded - set(map(storage_of, ctx.dirty_tensors))
        tape.savings.append(Saving(guarded | read, [tied[0].grad_fn], len(tape.writes), unguarded))
        return dict(zip(places, tied, strict=True))

    def _run_backward(
        self,
        function: Any,
        ctx: _Context,
        args: Sequence[Any],
        outputs: list[Any],
        incoming: dict[int, torch.Tensor],
    ) -> dict[int, torch.Tensor]:
        """The gradients that it gives, by the argument's position."""
        given = list(map(incoming.get, range(len(outputs))))
        for place, out in enumerate(outputs) if ctx.materialize_grads else ():
            if isinstance(out, torch.Tensor) and place not in incoming:
                given[place] = torch.zeros(out.shape, dtype=out.dtype, device=out.device)
        backward = function.backward if function.vjp is _SingleLevelFunction.vjp else function.vjp
        device = next(iter(incoming.values())).device.type
        casts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        wanted = [index for index, needs in enumerate(ctx.needs_input_grad) if needs]
        self._tape.in_backward = InnerAutograd()
        try:
            with torch.autocast(device, enabled=False) if casts else contextlib.nullcontext():
                found = _as_tuple(backward(ctx, *given))
                return {
                    index: found[index].sum_to_size(args[index].shape).to(args[index].dtype)
                    for index in wanted
                    if found[index] is not None
                }
        except Exception as error:
            self._tape.faults.append(untraceable(defining_line(backward), error))
            return {index: torch.zeros_like(args[index]) for index in wanted}  # For planning.
        finally:
            self._tape.in_backward = None

    def _extract(
        self, nodes: list[Node], given: list[Node], results: list[Node]
    ) -> tuple[torch.fx.GraphModule, list[Node]]:
        """Copies `nodes` into a module, and lists the earlier nodes that they read."""
        tape, graph = self._tape, torch.fx.Graph()
        moved = [n for n in nodes if n.op != "get_attr" and not is_grad_switch(n)]
        inside = set(moved)
        steps = [node for node in moved if node not in given]
        read = (operand for node in steps for operand in node.all_input_nodes)
        outside = {node: tape.first_node(node) for node in read if node not in inside}
        saved = list(dict.fromkeys(outside.values()))
        copies = {node: graph.placeholder(f"x{i}") for i, node in enumerate((*given, *saved))}
        copies |= {node: copies[first] for node, first in outside.items()}
        for node in steps:
            copies[node] = graph.create_node(
                node.op, node.target, *torch.fx.node.map_arg((node.args, node.kwargs), copies.get)
            )
        graph.output([copies[node] for node in results])
        return torch.fx.GraphModule(torch.nn.Module(), graph), saved


def untraceable(line: str, error: BaseException) -> Fault:
    cause = next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
    return Fault(
        line,
        f"this backward cannot be traced ({cause:.200})",
        "Write it with tensor ops whose shapes and branches do not depend on the data, or make the "
        "function a torch.library.custom_op with register_autograd",
        is_in_backward=True,
    )
