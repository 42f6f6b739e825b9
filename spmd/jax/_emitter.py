"""Adds the nodes that one equation becomes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax

from spmd._core import DistTensorSpec, ShardingError, Value
from spmd._graph import GraphBuilder
from spmd.jax._arguments import is_key

# It takes an Emitter and the equation's operands. It gives the results, or None, before adding any
# node, if no rule suits this use of the primitive.
Translation = Callable[..., Value | Sequence[Value] | None]


def spec_of_aval(aval: Any, what: str) -> DistTensorSpec:
    """A random key counts as one u32, and the gradient of an integer as a bool."""
    if not isinstance(aval, jax.core.ShapedArray | jax.ShapeDtypeStruct):
        raise ShardingError(
            f"{what} is {aval}, but a graph holds only arrays. Write that part as a pure function."
        )
    if is_key(aval.dtype):
        return DistTensorSpec(list(aval.shape), dtype="u32")
    dtype = "bool" if aval.dtype == jax.dtypes.float0 else aval.dtype.name
    try:
        return DistTensorSpec(list(aval.shape), dtype=dtype)
    except ShardingError as error:
        raise ShardingError(f"{what} is {aval}: {error}") from None


class Emitter:
    """Its nodes are named after the primitive. The helpers add none where nothing changes."""

    def __init__(self, builder: GraphBuilder, equation: Any, scope: str, line: str | None) -> None:
        self.primitive: str = equation.primitive.name
        self.params: dict[str, Any] = equation.params
        self.where = f"{self.primitive} ({line})" if line else self.primitive
        self.results = [spec_of_aval(v.aval, f"a result of {self.where}") for v in equation.outvars]
        self.added = 0  # Nodes.
        name = self.primitive.replace("-", "_")
        self._builder = builder
        self._name = f"{scope}.{name}" if scope else name
        self._place: dict[str, Any] = {"scope": scope, "line": line}

    @property
    def shape(self) -> list[int]:
        return self.results[0].shape

    def node(
        self, op: str, *args: Any, results: Sequence[DistTensorSpec] | None = None, **attrs: Any
    ) -> list[Value]:
        self.added += 1
        return self._builder.add_node(
            op, args, attrs, results=results, name=self._name, **self._place
        )

    def step(self, op: str, *args: Any, **attrs: Any) -> Value:
        """A node on the way, whose first result has the shape and dtype that its rule gives."""
        return self.node(op, *args, **attrs)[0]

    def result(
        self, op: str, *args: Any, shaped: Sequence[int] | None = None, **attrs: Any
    ) -> Value:
        """A node with the dtype of the equation's result, and its shape unless given another."""
        shape = self.shape if shaped is None else list(shaped)
        spec = DistTensorSpec(shape, dtype=self.results[0].dtype)
        return self.node(op, *args, results=[spec], **attrs)[0]

    def fallback(self, inputs: Sequence[Value], results: Sequence[DistTensorSpec]) -> list[Value]:
        self.added += 1
        return self._builder.add_fallback(
            self.primitive, inputs, results, name=self._name, **self._place
        )

    def unstack(self, x: Value) -> list[Value]:
        """The entries along dim 0, with names such as `scan(params.kernel)[3]`."""
        self.added += 1
        name = f"{self._name}({x.name})"
        return self._builder.add_node("unbind", [x, 0], name=name, **self._place)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return x if x.spec.shape == list(shape) else self.step("aten.reshape", x, list(shape))

    def expand(self, x: Value, shape: Sequence[int]) -> Value:
        return x if x.spec.shape == list(shape) else self.step("aten.expand", x, list(shape))

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        """Dim i of the result is dim `order[i]` of x."""
        order = [int(dim) for dim in order]
        return x if order == sorted(order) else self.step("transpose", x, order)

    def untranspose(self, x: Value, order: Sequence[int]) -> Value:
        """Dim i of x is dim `order[i]` of the result."""
        return self.transpose(x, [list(order).index(dim) for dim in range(len(order))])

    def broadcast(self, x: Value, shape: Sequence[int], dims: Sequence[int]) -> Value:
        """Dim i of x is dim `dims[i]` of the result."""
        sizes = dict(zip(dims, x.spec.shape, strict=True))
        if sizes:
            x = self.reshape(x, [sizes.get(dim, 1) for dim in range(len(shape))])
        return self.expand(x, shape)

    def pad(self, x: Value, amounts: Sequence[tuple[int, int]]) -> Value:
        flat = [int(amount) for pair in amounts for amount in pair]
        return self.step("pad", x, flat) if any(flat) else x

    def pad_to(self, x: Value, shape: Sequence[int]) -> Value:
        return self.pad(x, [(0, size - own) for size, own in zip(shape, x.spec.shape, strict=True)])

    def crop(self, x: Value, shape: Sequence[int]) -> Value:
        """A window of x. Where it starts makes no difference to a layout."""
        for dim, size in enumerate(shape):
            if size != x.spec.shape[dim]:
                x = self.step("aten.slice", x, dim, 0, int(size))
        return x
