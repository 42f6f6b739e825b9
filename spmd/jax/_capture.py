"""A JAX function as a graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from spmd._core import ShardingError, Value
from spmd._graph import Graph, GraphBuilder
from spmd.jax._arguments import Arguments, flatten, leaf_names
from spmd.jax._emitter import spec_of_aval
from spmd.jax._importer import Body, Importer
from spmd.jax._labels import Label

_FLOOR = (0, 10)


@dataclass
class Captured:
    graph: Graph
    jaxpr: Any  # Closed.
    body: Body
    structure: Any  # The result's PyTreeDef.


def check_function(caller: str, fn: Any) -> None:
    if jax.__version_info__ < _FLOOR:
        floor = ".".join(map(str, _FLOOR))
        raise ImportError(
            f"spmd.jax.{caller} needs JAX {floor} or later, and this is {jax.__version__}. "
            "Upgrade it with: pip install -U jax"
        )
    if not callable(fn):
        raise TypeError(f"{caller} takes a function first, got {type(fn).__name__}.")


def _name_of(fn: Callable[..., Any]) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__))


def _add_sources(builder: GraphBuilder, arguments: Arguments, parameters: set[str]) -> list[Value]:
    dims, sources = arguments.batch_dims(parameters), []
    for name, type_ in zip(arguments.names, arguments.types, strict=True):
        spec = spec_of_aval(type_, f'"{name}"')
        if name in parameters:
            sources.append(builder.parameter(name, spec))
        else:
            sources.append(
                builder.input(name, spec, dims=dims.get(name), requires_grad=not parameters)
            )
    return sources


def capture_call(fn: Callable[..., Any], arguments: Arguments, parameters: set[str]) -> Captured:
    try:
        jaxpr, result = jax.make_jaxpr(arguments.call, return_shape=True)(*arguments.types)
    except jax.errors.ConcretizationTypeError as error:
        raise ShardingError(
            f"{_name_of(fn)} needs the value of a traced array, and all its arguments are traced. "
            "Bind a setting such as train=True with functools.partial."
        ) from error
    names = [name or "output" for name in leaf_names(result, "")]
    if not names:
        raise ShardingError(f"{_name_of(fn)} must return arrays, got {result!r:.60}.")
    builder = GraphBuilder(_name_of(fn))
    sources = _add_sources(builder, arguments, parameters)
    body = Importer(builder).add_body(jaxpr.jaxpr, sources, Label())
    graph = builder.build(dict(zip(names, body.outputs, strict=True)))
    return Captured(graph, jaxpr, body, jax.tree_util.tree_structure(result))


def capture(
    fn: Callable[..., Any],
    /,
    *args: Any,
    parameters: str | Sequence[str] | None = None,
    **kwargs: Any,
) -> Graph:
    """Records what `fn(*args, **kwargs)` computes, without running it.

    The arguments are pytrees of arrays or `ShapeDtypeStruct`s, and are all traced, as by `jax.jit`.
    Each leaf is named by its path, such as `params.head.kernel`. `parameters` gives the paths that
    hold the weights, by default the argument `params`. Only those take gradients or, if there are
    none, all inputs.
    """
    check_function("capture", fn)
    arguments = flatten(fn, args, kwargs)
    return capture_call(fn, arguments, arguments.under(parameters)).graph
