"""A module's state and a call's arguments, by the names that a graph gives them."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from spmd._core import DistTensorSpec, ShardingError, Value
from spmd._tree import child_path, positional_names


def state_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {
        **dict(module.named_parameters(remove_duplicate=False)),
        **dict(module.named_buffers(remove_duplicate=False)),
    }


def modes_of(module: torch.nn.Module) -> list[bool]:
    return [child.training for child in module.modules()]


def named_arguments(
    signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Each leaf of the arguments by its path, in the order that `torch.export` flattens them."""
    named = {}
    arguments = [*zip(positional_names(signature, args, kwargs), args, strict=True)]
    for name, argument in (*arguments, *kwargs.items()):
        for keys, leaf in pytree.tree_flatten_with_path(argument)[0]:
            path = name
            for key in keys:
                path = child_path(path, next(iter(vars(key).values())))
            named[path] = leaf
    return named


def match_tensors(
    caller: str, kind: str, planned: Mapping[str, Value], given: Mapping[str, Any]
) -> dict[int, Any]:
    """The given tensors by value id, if they are the ones that the plan was made for."""
    for name in sorted(planned.keys() ^ given.keys()):
        problem = "is missing" if name in planned else "is not in the plan"
        raise ShardingError(f'{caller}: the {kind} "{name}" {problem}.')
    tensors: dict[int, Any] = {}
    for name, value in planned.items():
        spec = DistTensorSpec(list(given[name].shape), dtype=given[name].dtype)
        if spec != value.spec:
            raise ShardingError(
                f'{caller}: the {kind} "{name}" is {spec}, but the plan was made for {value.spec}.'
            )
        if tensors.setdefault(value.id, given[name]) is not given[name]:
            raise ShardingError(f'{caller}: "{name}" is tied in the plan, but not in the module.')
    return tensors
