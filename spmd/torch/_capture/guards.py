"""Catches what a forward pass does to tensors and to randomness without calling an op."""

from __future__ import annotations

import contextlib
import os
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.autograd import graph
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from spmd.torch._capture.ctc import traceable
from spmd.torch._capture.tape import Tape
from spmd.torch._faults import Fault, calling_line, defining_line, frames, is_model_code

BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_ACCUMULATING = (torch.autograd.backward, torch.Tensor.backward)
_USE_A_FUNCTION = "Remove it, or move what it does into the backward of a torch.autograd.Function"
DRAW_WITH_TORCH = (
    "Draw with torch.rand and choose with torch.where, or draw outside the module and pass the "
    "result in as a tensor"
)


def _module_hooks(module: torch.nn.Module) -> Iterator[tuple[str, dict[int, Any]]]:
    for kind in BACKWARD_HOOKS:
        yield "every module", getattr(torch.nn.modules.module, f"_global{kind}")
        for name, child in module.named_modules():
            yield f'the module "{name}"' if name else "the module", getattr(child, kind)


def hook_faults(module: torch.nn.Module) -> list[Fault]:
    """Backward hooks that are in place before the call."""
    faults = [
        Fault(
            defining_line(hook),
            f"this backward hook on {owner} would not run",
            _USE_A_FUNCTION,
            True,
        )
        for owner, hooks in _module_hooks(module)
        for hook in hooks.values()
    ]
    remedy = "Register it after parallelize, on the parameter of the module that it returns"
    return faults + [
        Fault(defining_line(hook), f'this hook on "{name}" would not run', remedy, True)
        for name, parameter in module.named_parameters()
        for kind in TENSOR_HOOKS
        for hook in (getattr(parameter, kind, None) or {}).values()
    ]


@contextlib.contextmanager
def without_backward_hooks(module: torch.nn.Module) -> Iterator[None]:
    """They are reported already, and would hide the gradients that pass them."""
    with contextlib.ExitStack() as stack:
        for _, hooks in _module_hooks(module):
            if hooks:
                stack.enter_context(mock.patch.dict(hooks, clear=True))
        yield


class _Assignment(NamedTuple):
    """`tensor.data = values`."""

    tensor: Node
    earlier_aliases: list[Node]
    last_node: Node
    line: str


class Guards(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape
        self._data_aliases: set[Node] = set()
        self._assignments: list[_Assignment] = []

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        tape, kwargs = self._tape, kwargs or {}
        if tape.is_in_op:
            return func(*args, **kwargs)
        attribute = getattr(func, "__self__", None)
        if attribute is torch.Tensor.data:
            return self._data(*args) if func.__name__ == "__get__" else self._assign(*args)
        if func in (torch.Tensor.register_hook, torch.Tensor.register_post_accumulate_grad_hook):
            tape.add_fault("this hook on a tensor would not run", _USE_A_FUNCTION, True)
        elif attribute is torch.Tensor.grad_fn and self._caller_names(
            "register_hook", "register_prehook"
        ):
            tape.add_fault("a hook on a grad_fn would not run", _USE_A_FUNCTION, True)
        elif attribute is torch.Tensor.grad and self._caller_names("grad"):
            tape.add_fault("this uses .grad inside the call", "Do that in the training loop")
        elif tape.in_backward and func in _ACCUMULATING:
            raise RuntimeError(
                "it calls backward(), where only torch.autograd.grad can be followed"
            )
        elif func in (torch.autograd.grad, *_ACCUMULATING) and not tape.in_backward:
            tape.add_fault(
                "this runs autograd inside the call",
                "Write the derivative out with tensor ops",
            )
        elif any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
            tape.add_fault("this draws from a generator of its own", "Leave out generator=")
            kwargs = {key: value for key, value in kwargs.items() if key != "generator"}
        return traceable(func)(*args, **kwargs)

    def _caller_names(self, *names: str) -> bool:
        """Whether model code is the direct caller, and mentions one of these names."""
        callers = (f for f in frames() if f.f_code.co_filename != __file__)
        code = next(f.f_code for f in callers if f.f_code.co_name != "__torch_function__")
        return is_model_code(code.co_filename) and not set(names).isdisjoint(code.co_names)

    def _data(self, tensor: torch.Tensor) -> torch.Tensor:
        alias = tensor.detach()
        self._data_aliases.add(self._tape.node_of(alias))
        return alias

    def _assign(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        """Treats `tensor.data = values` as a copy, which `faults` checks to be the same thing."""
        tape = self._tape
        node, source = tape.node_of(tensor), tape.node_of(values)
        is_shared = source is not None and tape.lineage(source)[-1] in tape.sources
        if (
            (tensor.shape, tensor.dtype) != (values.shape, values.dtype)
            or node is None
            or (is_shared and tape.lineage(source)[-1] is not tape.lineage(node)[-1])
        ):
            tape.add_fault(
                "this gives .data another shape or dtype, or another tensor's memory",
                "Use a new tensor, or copy_ under torch.no_grad()",
            )
            return
        node = tape.first_node(node)
        owner = tape.lineage(node)[-1]
        aliases = [
            n for n in (owner, *tape.parents) if n is not node and tape.lineage(n)[-1] is owner
        ]
        values = values.detach().clone()
        self._assignments.append(_Assignment(node, aliases, tape.last_node(), calling_line()))
        self._data(tensor).copy_(values)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        entropy = "this draws from the system's entropy", DRAW_WITH_TORCH
        seeding = "this seeds PyTorch's generator in each call", "Seed it in the training loop"
        rewinding = "this rewinds PyTorch's generator", "Draw once, and use the result twice"
        packing = "these hooks on saved tensors would not run", "Remove them", True
        with (
            self._spying(os, "urandom", entropy),
            # SystemRandom, `secrets` and NumPy's unseeded generators all come here.
            self._spying(random, "_urandom", entropy),
            self._spying(random.Random, "seed", entropy, lambda _, a=None, *__, **___: a is None),
            # torch.manual_seed calls this, whichever devices there are.
            self._spying(torch.cuda, "manual_seed_all", seeding, through="torch."),
            self._spying(torch, "set_rng_state", rewinding, through="torch.random"),
            self._spying(graph.saved_tensors_hooks, "__enter__", packing, _is_users_packing),
            self,
        ):
            yield

    def _spying(
        self,
        owner: Any,
        name: str,
        fault: tuple[Any, ...],
        applies: Callable[..., bool] = lambda *_, **__: True,
        through: str | None = None,
    ) -> Any:
        """Reports each call that the model makes to a function."""
        function = getattr(owner, name)

        def spy(*args: Any, **kwargs: Any) -> Any:
            if (
                not self._tape.is_in_op
                and applies(*args, **kwargs)
                and _is_called_by_model(through)
            ):
                self._tape.add_fault(*fault)
            return function(*args, **kwargs)

        return mock.patch.object(owner, name, spy)

    def data_faults(self, reached: set[Any]) -> Iterator[Fault]:
        """Where autograd's check on saved tensors does not see a write, PyTorch's backward reads
        the new values. `reached` holds the grad_fns that backward can run."""
        tape = self._tape
        live = [saving for saving in tape.savings if not reached.isdisjoint(saving.grad_fns)]
        for index, write in enumerate(tape.writes):
            is_through_data = not self._data_aliases.isdisjoint(tape.lineage(write.target))
            if not write.is_in_checkpoint and any(
                tape.storages.get(write.target) in (s.storages if is_through_data else s.unguarded)
                for s in live
                if s.writes_before <= index
            ):
                yield Fault(
                    write.line,
                    "this changes a tensor that backward has saved, unseen by autograd",
                    "Write to it before its use, or let that use read a clone",
                    is_in_backward=True,
                )
        for assignment in self._assignments:
            later = set(tape.nodes_after(assignment.last_node))
            if any(not later.isdisjoint(alias.users) for alias in assignment.earlier_aliases):
                yield Fault(
                    assignment.line,
                    "this replaces .data while another name for the old values is still in use",
                    "Clone the old values first",
                )


def _is_users_packing(hooks: Any) -> bool:
    """PyTorch's own, such as `save_on_cpu`, give each tensor back as it was."""
    return type(hooks) is graph.saved_tensors_hooks or not type(hooks).__module__.startswith(
        "torch."
    )


def _is_called_by_model(through: str | None) -> bool:
    """Not by PyTorch for its own ends, by a library as it loads, or by another thread.

    PyTorch's modules whose names begin with `through` pass on the model's own call.
    """
    has_model_code = False
    for frame in frames():
        module = frame.f_globals.get("__name__", "")
        has_model_code |= is_model_code(frame.f_code.co_filename)
        if module == "spmd.torch._capture.traced":
            return has_model_code
        passes_on = through is not None and module.startswith(through)
        is_torchs = module.startswith("torch.") and not (has_model_code or passes_on)
        if is_torchs or frame.f_code.co_name == "_find_and_load":
            break
    return False
