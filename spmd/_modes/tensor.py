"""What tensors of both modes share: operators, and the way that an op finds its mode."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NoReturn, Protocol

import numpy as np

from spmd._core import DistTensorSpec, ShardingError
from spmd._runtime.call import Call


class Mode(Protocol):
    def _apply(self, op: str, call: Call) -> list[Any]: ...


TRACE: ContextVar[Any] = ContextVar("trace", default=None)


def map_arguments(convert: Callable[[Any], Any], call: Call) -> Call:
    """Converts each argument, and each element of one that is a list or a tuple."""

    def visit(value: Any) -> Any:
        return [convert(v) for v in value] if isinstance(value, list | tuple) else convert(value)

    kwargs = {key: visit(value) for key, value in call.kwargs.items()}
    return Call(call.kernel, [visit(value) for value in call.args], kwargs)


def apply(op: str, call: Call) -> list[Any]:
    """Runs an op in the trace under way, or on its DistTensors, or else on plain arrays."""
    values: list[Any] = []
    map_arguments(values.append, call)
    mode: Mode | None = TRACE.get()
    if mode is None:
        mode = next((value for value in values if isinstance(value, Tensor)), None)
    if mode is not None:
        return mode._apply(op, call)
    results = call.run()
    return [np.asarray(r) for r in (results if isinstance(results, list | tuple) else [results])]


@functools.cache
def _ops() -> ModuleType:
    from spmd import ops  # It builds on this module.

    return ops


def _operator(name: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        return getattr(_ops(), name)(*((other, self) if reflected else (self, other)))

    return method


def _method(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(_ops(), name)(self, *args, **kwargs)

    return method


class Tensor:
    """A tensor's type, with operators that stand for `spmd.ops`. Tensors are immutable."""

    __array_ufunc__ = None  # Makes `array + tensor` come here.

    def __init__(self, spec: DistTensorSpec) -> None:
        self._spec = spec

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._spec.shape)

    @property
    def ndim(self) -> int:
        return self._spec.ndim

    @property
    def dtype(self) -> str | None:
        return self._spec.dtype

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __hash__ = object.__hash__
    __lt__, __le__ = _operator("less_than"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater_than"), _operator("greater_equal")
    __neg__, __abs__ = _method("negative"), _method("abs")
    sum, mean, max, min = _method("sum"), _method("mean"), _method("max"), _method("min")
    astype = _method("cast")

    def reshape(self, *shape: Any) -> Any:
        return _ops().reshape(self, _unpacked(shape))

    def transpose(self, *perm: Any) -> Any:
        return _ops().transpose(self, _unpacked(perm) or None)

    T = property(transpose)

    def __getitem__(self, key: Any) -> Any:
        """Basic indexing: ints, slices, None and one ellipsis."""
        return _ops()._index(self, key if isinstance(key, tuple) else (key,))

    def __bool__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} has no truth value.")

    def __iter__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} is not iterable; use spmd.ops.split.")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"a {type(self).__name__} is not a NumPy array; use spmd.ops, or a DistTensor's full()."
        )

    def _apply(self, op: str, call: Call) -> list[Any]:
        raise ShardingError(f"{op}: {self!r} has no values outside spmd.trace.")


def _unpacked(values: tuple[Any, ...]) -> list[Any]:
    is_nested = len(values) == 1 and isinstance(values[0], list | tuple)
    return list(values[0] if is_nested else values)
