"""Walks nested containers, naming each leaf by its path."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

from spmd._core import ShardingError

MAX_DEPTH = 100


class Opened(NamedTuple):
    """One level of a container."""

    keys: Sequence[Any]
    children: Sequence[Any]
    rebuild: Callable[[list[Any]], Any]  # The same container around other children.


Opener = Callable[[Any], Opened | None]  # It gives None for a leaf.
Visit = Callable[[str, Any], Any]


def child_path(path: str, key: object) -> str:
    """`batch.x` for a key that reads as a name, and otherwise `weights[0]` or `table['a b']`."""
    if isinstance(key, str) and key.isidentifier():
        return f"{path}.{key}" if path else key
    return f"{path or 'output'}[{key!r}]"


def open_builtin(tree: Any) -> Opened | None:
    """Opens mappings, lists and tuples."""
    if isinstance(tree, Mapping):
        return open_mapping(tree, tree if isinstance(tree, dict) else {})
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return Opened(tree._fields, tree, lambda children: type(tree)(*children))
    if isinstance(tree, list | tuple):
        return Opened(range(len(tree)), tree, list if isinstance(tree, list) else tuple)
    return None


def open_mapping(mapping: Mapping[Any, Any], template: MutableMapping[Any, Any]) -> Opened:
    """It is rebuilt by filling a copy of `template`."""

    def rebuild(children: list[Any]) -> Any:
        filled = copy.copy(template)
        for key, child in zip(mapping, children, strict=True):
            filled[key] = child
        return filled

    return Opened(list(mapping), list(mapping.values()), rebuild)


def map_leaves(
    visit: Visit, tree: Any, path: str, opener: Opener = open_builtin, depth: int = 0
) -> Any:
    """A copy of `tree`, with the same container types, of what `visit(path, leaf)` returns."""
    if depth > MAX_DEPTH:
        raise ShardingError(
            f"{path[:60]}... nests over {MAX_DEPTH} levels deep; does it contain itself?"
        )
    if (opened := opener(tree)) is None:
        return visit(path, tree)
    children = [
        map_leaves(visit, child, child_path(path, key), opener, depth + 1)
        for key, child in zip(opened.keys, opened.children, strict=True)
    ]
    return opened.rebuild(children)


def leaves(tree: Any, path: str, opener: Opener = open_builtin) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []

    def visit(name: str, leaf: Any) -> Any:
        found.append((name, leaf))
        return leaf

    map_leaves(visit, tree, path, opener)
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
