"""Walks nested dicts, lists and tuples, naming each leaf by its path."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from spmd._core import ShardingError

MAX_DEPTH = 100


def child_path(path: str, key: object) -> str:
    """`batch.x` for a key that reads as a name, and otherwise `weights[0]` or `table['a b']`."""
    if isinstance(key, str) and key.isidentifier():
        return f"{path}.{key}" if path else key
    return f"{path or 'output'}[{key!r}]"


def map_leaves(visit: Callable[[str, Any], Any], tree: Any, path: str, depth: int = 0) -> Any:
    """A copy of `tree`, with the same container types, of what `visit(path, leaf)` returns."""
    if depth > MAX_DEPTH:
        raise ShardingError(
            f"{path[:60]}... nests over {MAX_DEPTH} levels deep; does it contain itself?"
        )

    def child(key: object, value: Any) -> Any:
        return map_leaves(visit, value, child_path(path, key), depth + 1)

    if isinstance(tree, Mapping):
        mapped = copy.copy(tree) if isinstance(tree, dict) else {}
        for key, value in tree.items():
            mapped[key] = child(key, value)
        return mapped
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return type(tree)(*map(child, tree._fields, tree))
    if isinstance(tree, list | tuple):
        items = [child(index, value) for index, value in enumerate(tree)]
        return items if isinstance(tree, list) else tuple(items)
    return visit(path, tree)


def leaves(tree: Any, path: str) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []

    def visit(name: str, leaf: Any) -> Any:
        found.append((name, leaf))
        return leaf

    map_leaves(visit, tree, path)
    return found


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # A function written in C.
        return inspect.signature(lambda *args, **kwargs: None)


def positional_names(
    signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Iterator[str]:
    """The name of each of `args` in a call: its parameter's, or `args[0]` under `*args`."""
    signature.bind(*args, **kwargs)
    for parameter in list(signature.parameters.values())[: len(args)]:
        if parameter.kind is parameter.VAR_POSITIONAL:
            count = len(args) - list(signature.parameters).index(parameter.name)
            yield from (f"{parameter.name}[{index}]" for index in range(count))
            return
        yield parameter.name
