"""Answers a call that holds Paddle's specs, by the same rule on ours."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from spmd._core import DistTensorSpec, ShardingError, SpmdRule
from spmd._paddle import gradients, objects, operands

Answer = tuple[list[Any], list[Any]]


def _mapped(convert: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_mapped(convert, item) for item in value]
    if isinstance(value, dict):
        return {key: _mapped(convert, item) for key, item in value.items()}
    return convert(value)


def _outermost_cuts(value: Any) -> Any:
    if not isinstance(value, DistTensorSpec):
        return value
    flat = DistTensorSpec(value)
    flat.multi_dims_mapping = [axes[:1] for axes in value.multi_dims_mapping]
    return flat


def _ask(rule: SpmdRule, method: str, args: list[Any], attrs: dict[str, Any]) -> Answer:
    name = "" if rule._is_custom else rule.name
    if method == "infer_backward" and name in gradients.FORMS:
        return gradients.FORMS[name].answer(rule, args, attrs)
    inputs, outputs = getattr(rule, method)(*operands.our_arguments(name, method, args), **attrs)
    return inputs, outputs if method == "infer_gradient" else operands.their_outputs(name, outputs)


def _for_paddle(ours: Answer, mesh: Any) -> Answer:
    # Paddle's attr can be told of no pending reduction but a sum, so the op runs whole along the
    # mesh dims that would leave another.
    whole: set[int] = set()
    for output in ours[1]:
        if not isinstance(output, list):
            whole.update(axis for axis, op in output.partial.items() if op != "sum")
    inputs, outputs = _mapped(lambda attr: objects.their_attr(attr, mesh, whole), ours)
    return inputs, outputs


def answer(rule: SpmdRule, method: str, args: tuple[Any, ...], attrs: dict[str, Any]) -> Answer:
    meshes: list[Any] = []

    def convert(value: Any) -> Any:
        if isinstance(value, DistTensorSpec):
            raise TypeError(
                f"{rule.name}: {method} got both Paddle's specs and spmd's {value}. The kind "
                "decides what the call means, so pass all of one kind."
            )
        if not objects.is_spec(value):
            return objects.our_attr_value(value)
        try:
            spec = objects.our_spec(value)
        except ShardingError as error:
            raise ShardingError(f"{rule.name}: {error}") from None
        if not meshes and spec.process_mesh is not None:
            meshes.append(value.process_mesh())
        return spec

    call = _mapped(convert, (args, attrs))
    ours = _ask(rule, method, *call)
    try:
        return _for_paddle(ours, meshes[0])
    except ShardingError:  # Nested cuts led to a strided one. Flat inputs give flat answers.
        return _for_paddle(_ask(rule, method, *_mapped(_outermost_cuts, call)), meshes[0])
