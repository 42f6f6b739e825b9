"""What tensors of both modes share: a type, and operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from spmd import ops
from spmd._core import DistTensorSpec, ShardingError
from spmd._runtime.call import Call
from spmd.ops._dispatch import Mode


def _operator(name: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        return getattr(ops, name)(*((other, self) if reflected else (self, other)))

    return method


def _method(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(ops, name)(self, *args, **kwargs)

    return method


class Tensor(Mode):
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
        return ops.reshape(self, _unpacked(shape))

    def transpose(self, *perm: Any) -> Any:
        return ops.transpose(self, _unpacked(perm) or None)

    T = property(transpose)

    def __getitem__(self, key: Any) -> Any:
        """Basic indexing: ints, slices, None and one ellipsis."""
        return _index(self, key if isinstance(key, tuple) else (key,))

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


def _slice(x: np.ndarray, dim: int, start: int | None, end: int | None, step: int) -> Any:
    return x[(slice(None),) * dim + (slice(start, end, step),)]


def _index(x: Any, keys: tuple[Any, ...]) -> Any:
    named = len([key for key in keys if key is not None and key is not ...])
    if named > x.ndim or len([key for key in keys if key is ...]) > 1:
        raise IndexError(f"too many indices for a tensor of shape {x.shape}.")
    dim, unnamed = 0, x.ndim - named
    for key in keys:
        if key is ...:
            dim += unnamed
        elif key is None:
            x, dim = ops.call("unsqueeze", x, dim, kernel=np.expand_dims), dim + 1
        elif isinstance(key, slice):
            if key != slice(None):
                step = 1 if key.step is None else key.step
                x = ops.call("aten.slice", x, dim, key.start, key.stop, step, kernel=_slice)
            dim += 1
        else:
            x = ops.call(
                "aten.select", x, dim, key, kernel=lambda x, dim, index: x.take(index, dim)
            )
    return x
