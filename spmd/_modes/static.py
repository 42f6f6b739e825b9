"""Static mode: a function's ops become a graph."""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from spmd._core import DistTensorSpec, ShardingError, Value
from spmd._graph import Graph, GraphBuilder
from spmd._modes.module import Module, Parameter
from spmd._modes.tensor import Tensor
from spmd._runtime.arrays import NUMPY
from spmd._runtime.call import Call
from spmd._tree import leaves, map_leaves, positional_names, signature_of
from spmd.ops._dispatch import TRACE, Mode


class Tracer(Tensor):
    """Stands for a value of the graph that is being traced."""

    def __init__(self, owner: Trace, value: Value) -> None:
        super().__init__(value.spec)
        self._owner, self._value = owner, value

    def __repr__(self) -> str:
        return f"Tracer({self._spec})"


def _type_of(tensor: Any) -> DistTensorSpec | None:
    if isinstance(tensor, np.ndarray):
        return NUMPY.spec_of(tensor)
    if isinstance(tensor, Tensor):
        return tensor._spec
    return tensor if isinstance(tensor, DistTensorSpec) else None


def _calling_line() -> str | None:
    """The innermost line that is not part of the ops and layers themselves."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(
        ("spmd._modes", "spmd.ops", "spmd.nn")
    ):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else None


class Trace(Mode):
    def __init__(self, name: str) -> None:
        self.builder = GraphBuilder(name)
        self._scope = ""
        # By id. Each entry holds its object, so that the id is not reused.
        self._modules: dict[int, tuple[Module, str]] = {}
        self._values: dict[int, tuple[Any, Value]] = {}

    def free_name(self, wanted: str) -> str:
        taken = {path for _, path in self._modules.values()}
        name, count = wanted, 0
        while name in taken or name in self.builder:
            count += 1
            name = f"{wanted}_{count}"
        return name

    def add_module(self, module: Module, path: str) -> None:
        for name, child in module.named_modules(path):
            self._modules.setdefault(id(child), (child, name))
        for name, tensor in module.named_parameters(path).items():
            if id(tensor) in self._values:
                self.builder.tie(name, self._values[id(tensor)][1])
            elif (spec := _type_of(tensor)) is not None:
                self._values[id(tensor)] = tensor, self.builder.parameter(name, spec)

    def add_argument(self, path: str, leaf: Any) -> Any:
        if isinstance(leaf, Module):
            self.add_module(leaf, path)
        spec = _type_of(leaf)
        if spec is None:
            return leaf
        return Tracer(self, self.builder.input(self.free_name(path), spec))

    @contextlib.contextmanager
    def inside(self, module: Module) -> Iterator[None]:
        """Names the nodes made in the block after `module`."""
        if id(module) not in self._modules:
            self.add_module(module, self.free_name(type(module).__name__.lower()))
        outer, self._scope = self._scope, self._modules[id(module)][1]
        try:
            yield
        finally:
            self._scope = outer

    def value_of(self, tensor: Any) -> Any:
        """The graph's value for a tensor. Any other argument stays as it is."""
        if isinstance(tensor, Tracer):
            if tensor._owner is not self:
                raise ShardingError(f"{tensor!r} belongs to another trace.")
            return tensor._value
        if id(tensor) not in self._values:
            spec = _type_of(tensor)
            if spec is None:
                return tensor
            if isinstance(tensor, Parameter):
                value = self.builder.parameter(self.free_name("parameter"), spec)
            else:
                name = f"{self._scope}.constant" if self._scope else "constant"
                value = self.builder.constant(name, spec, tensor)
            self._values[id(tensor)] = tensor, value
        return self._values[id(tensor)][1]

    def _apply(self, op: str, call: Call) -> list[Any]:
        call = call.mapped(self.value_of)
        outputs = self.builder.add_node(
            op, call.args, call.kwargs, scope=self._scope, line=_calling_line(), kernel=call.kernel
        )
        return [Tracer(self, value) for value in outputs]


def trace(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Graph:
    """Records what `function(*args, **kwargs)` does with `spmd.ops` and `spmd.nn`.

    Each spec, DistTensor or NumPy array among the arguments, nested in dicts, lists and tuples or
    not, becomes an input named by its path, such as `batch.x` or `weights[0]`. Only its shape and
    dtype are kept: layouts are given to `propagate`.
    """
    if not callable(function):
        raise TypeError(f"trace takes a function first, got {type(function).__name__}.")
    state = Trace(getattr(function, "__name__", type(function).__name__))
    layer = getattr(function, "__self__", function)
    if isinstance(layer, Module):
        state.add_module(layer, "")
    called = function.forward if isinstance(function, Module) else function
    names = positional_names(signature_of(called), args, kwargs)
    traced = [map_leaves(state.add_argument, a, name) for name, a in zip(names, args, strict=True)]
    keywords = {name: map_leaves(state.add_argument, a, name) for name, a in kwargs.items()}

    token = TRACE.set(state)
    try:
        result = function(*traced, **keywords)
    finally:
        TRACE.reset(token)

    outputs = [(path or "output", state.value_of(leaf)) for path, leaf in leaves(result, "")]
    tensors = {name: value for name, value in outputs if isinstance(value, Value)}
    if not tensors:
        raise ShardingError(
            f"trace: the function must return tensors, alone or in dicts, lists and tuples; "
            f"got {type(result).__name__}."
        )
    return state.builder.build(tensors)
