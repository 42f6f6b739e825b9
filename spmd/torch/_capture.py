from __future__ import annotations

import contextlib
import inspect
import operator
import os
import re
import warnings
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from spmd._core import DistTensorSpec, ShardingError, Value, contains_spmd_rule, get_spmd_rule
from spmd._graph import Graph
from spmd._tree import leaves, signature_of
from spmd.torch import _example
from spmd.torch._aten import aten, fallback_call, op_name, rule_call
from spmd.torch._export import export
from spmd.torch._module import modes_of, named_arguments, state_of

_NO_DATA = DistTensorSpec([0], dtype="f32")  # For a result that an op leaves out.


@dataclass
class Origin:
    """What a graph was captured from, and how its values map back."""

    module: weakref.ref[torch.nn.Module]
    signature: inspect.Signature
    example: Any  # The args and kwargs, with their tensors on the meta device.
    modes: list[bool]  # Whether each submodule was in training.
    settings: dict[str, Any]  # The arguments that are not tensors.
    results: list[Any] = field(default_factory=list)  # Values, and constants that are returned.
    structure: Any = None
    updates: dict[str, Value] = field(default_factory=dict)  # Buffers' new values.


class _Importer:
    def __init__(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        signature = signature_of(module.forward)
        arguments = named_arguments(signature, args, kwargs)
        example = pytree.tree_map_only(
            torch.Tensor,
            lambda t: torch.empty_like(t, device="meta").requires_grad_(t.requires_grad),
            (args, kwargs),
        )
        self.graph, self.module, self.arguments = Graph(), module, arguments
        self.graph._name = type(module).__name__
        with contextlib.suppress(TypeError):
            self.graph._example = _example.encode((args, kwargs))
        self.values: dict[torch.fx.Node, Any] = {}
        settings = {k: v for k, v in arguments.items() if not isinstance(v, torch.Tensor)}
        self.origin = self.graph._origin = Origin(
            weakref.ref(module), signature, example, modes_of(module), settings
        )

    def run(self, program: torch.export.ExportedProgram) -> Graph:
        nodes = list(program.graph.nodes)
        self._add_sources(program, [node for node in nodes if node.op == "placeholder"])
        for node in nodes:
            if node.op == "get_attr":
                self.values[node] = operator.attrgetter(node.target)(program.graph_module)
            elif node.op == "call_function":
                self.values[node] = self._add_call(node)
        self._add_outputs(program, self._resolve(nodes[-1].args[0]))
        return self.graph

    def _resolve(self, argument: Any) -> Any:
        return torch.fx.node.map_arg(argument, self.values.__getitem__)

    def _add_sources(self, program: Any, placeholders: Sequence[torch.fx.Node]) -> None:
        graph = self.graph
        stored: dict[int, Value] = {}  # By the tensor's id, since tied weights are one tensor.
        for name, tensor in state_of(self.module).items():
            if id(tensor) in stored:
                graph._tie(name, stored[id(tensor)])
            else:
                stored[id(tensor)] = graph._add_source(
                    name, _spec(tensor), "parameter", tensor.requires_grad
                )

        arguments = iter(self.arguments.items())
        for node, source in zip(placeholders, program.graph_signature.input_specs, strict=True):
            if source.kind == InputKind.USER_INPUT:
                name, value = next(arguments)
                if isinstance(value, torch.Tensor):
                    value = graph._add_source(name, _spec(value), "input", value.requires_grad)
            elif source.target in graph._sources["parameter"]:
                value = graph._sources["parameter"][source.target]
            elif source.kind == InputKind.CONSTANT_TENSOR:
                constant = program.constants[source.target]
                value = graph._add_constant(source.target, _spec(constant), constant)
            elif source.kind == InputKind.TOKEN:  # It orders ops that have side effects.
                value = graph._add_constant("token", _NO_DATA, torch.empty(0))
            else:
                raise ShardingError(f"capture does not support {source.kind.name} {node.name}.")
            self.values[node] = value

    def _add_call(self, node: torch.fx.Node) -> Any:
        args, kwargs = self._resolve((node.args, node.kwargs))
        if node.target is operator.getitem:
            return args[0][args[1]]
        if node.target is aten._assert_tensor_metadata.default:
            return None
        # Copies, and the spelling of views, depend on strides and so on the device. Leaving them
        # out lets a plan made on the meta device run the real module.
        if node.target is aten.clone.default:
            return args[0]
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target, args = aten.view.default, (args[0], list(node.meta["val"].shape))

        op = op_name(node.target)
        scope = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("",))[0]
        name = ".".join(filter(None, [scope, op.split(".")[min(1, op.count("."))]]))
        results, structure = pytree.tree_flatten(node.meta.get("val"))
        _check_static(node, name, results)
        if all(result is None for result in results):
            return None

        if contains_spmd_rule(op) and isinstance(node.target, torch._ops.OpOverload):
            specs = [_NO_DATA if result is None else _spec(result) for result in results]
            try:
                made = self.graph._add_node(
                    name, op, rule_call(node.target, args, kwargs), specs, _line(node)
                )
                return pytree.tree_unflatten(made, structure)
            except (ShardingError, TypeError) as error:
                if get_spmd_rule(op)._is_custom:
                    raise
                warnings.warn(f"{error} The op will run replicated.", stacklevel=5)

        specs = [_spec(result) for result in results if result is not None]
        call = fallback_call(node.target, args, kwargs)
        supply = iter(self.graph._add_fallback(name, op, call, specs, _line(node)))
        return pytree.tree_unflatten(
            [None if r is None else next(supply) for r in results], structure
        )

    def _add_outputs(self, program: Any, values: Sequence[Any]) -> None:
        origin = self.origin
        for value, output in zip(values, program.graph_signature.output_specs, strict=True):
            if output.kind == OutputKind.USER_OUTPUT:
                origin.results.append(value)
            elif output.target in self.graph._sources["parameter"]:
                origin.updates[output.target] = value
        origin.structure = program.call_spec.out_spec

        marks = [torch.empty(0) for _ in origin.results]
        marked = pytree.tree_unflatten(marks, origin.structure)
        paths = {id(leaf): path or "output" for path, leaf in leaves(marked, "")}
        places = [i for i, value in enumerate(origin.results) if isinstance(value, Value)]
        named = {paths.get(id(marks[i]), f"output[{i}]"): origin.results[i] for i in places}
        for place, value in zip(places, self.graph._add_outputs(named), strict=True):
            origin.results[place] = value


def _spec(tensor: torch.Tensor) -> DistTensorSpec:
    return DistTensorSpec([int(size) for size in tensor.shape], dtype=tensor.dtype)


def _line(node: torch.fx.Node) -> str | None:
    """The innermost line that made the node, outside PyTorch and the hub kernels' wrapper."""
    frames = re.findall(r'File "(.*?)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [
        (path, line)
        for path, line in frames
        if not path.startswith(os.path.dirname(torch.__file__)) and "/kernels/layer/" not in path
    ]
    return f"{os.path.basename(own[-1][0])}:{own[-1][1]}" if own else None


def _check_static(node: torch.fx.Node, name: str, results: Sequence[Any]) -> None:
    op = op_name(node.target)
    for result in filter(lambda result: result is not None, results):
        if not isinstance(result, torch.Tensor) or not all(type(n) is int for n in result.shape):
            raise ShardingError(
                f'{op} (node "{name}") gives a shape or a number that depends on the data, so '
                "what follows it cannot be planned. Use a form of fixed shape, such as torch.where."
            )
    if "as_strided" in op:
        base = node.all_input_nodes[0].meta["val"]
        if not base.is_contiguous() or base.storage_offset():
            raise ShardingError(
                f'{op} (node "{name}") reads the storage under a view; clone it first.'
            )


def capture(
    module: torch.nn.Module, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
) -> Graph:
    """The graph of `module(*args, **kwargs)`, for these shapes. Nothing is computed.

    Inputs go by argument name and parameters by state-dict name. The module may be on the meta
    device. Arguments that are not tensors are fixed at their values.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"capture takes a torch.nn.Module, got {type(module).__name__}.")
    if not isinstance(args, tuple | list):
        raise TypeError(f"capture: args must be a tuple, as in (x,), got {type(args).__name__}.")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"capture: kwargs must be a dict, got {type(kwargs).__name__}.")
    args, kwargs = tuple(args), dict(kwargs or {})
    importer = _Importer(module, args, kwargs)
    return importer.run(export(module, args, kwargs))
