"""A call's arrays, named by their paths."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from spmd._core import ShardingError
from spmd._text.names import unknown
from spmd._tree import child_path, positional_names, signature_of


def leaf_names(tree: Any, root: str) -> list[str]:
    """The path of each leaf of a pytree, in JAX's order."""
    names = []
    for keys, _ in jax.tree_util.tree_leaves_with_path(tree):
        path = root
        for key in keys:
            found = (getattr(key, field) for field in ("key", "idx", "name") if hasattr(key, field))
            path = child_path(path, next(found, str(key)))
        names.append(path)
    return names


def is_within(name: str, path: str) -> bool:
    return name == path or name.startswith((f"{path}.", f"{path}["))


def is_key(dtype: Any) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))


def _abstract(name: str, leaf: Any) -> Any:
    """The leaf's shape and dtype, without its sharding."""
    try:
        aval = jax.typeof(leaf)
    except TypeError:
        raise TypeError(
            f'"{name}" must be an array, a number or a ShapeDtypeStruct, got '
            f"{type(leaf).__name__}. Bind other arguments with functools.partial."
        ) from None
    if not isinstance(aval, jax.core.ShapedArray):
        raise ShardingError(f'"{name}" is {aval}. Pass an array, and return its new value.')
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


@dataclass
class Arguments:
    """The leaves of a call's arguments, in the order of the function's signature."""

    names: list[str]
    leaves: list[Any]
    types: list[Any]  # ShapeDtypeStructs.
    call: Callable[..., Any]  # The function, taking other leaves in their place.

    def under(self, paths: str | Sequence[str] | None) -> set[str]:
        """The names within `paths`. None stands for the argument `params`, if there is one."""
        if paths is None:
            return {name for name in self.names if is_within(name, "params")}
        listed = [paths] if isinstance(paths, str) else paths
        if not isinstance(listed, list | tuple) or not all(isinstance(p, str) for p in listed):
            raise TypeError(
                f'parameters must be a path such as "params", or a list of them, got {paths!r:.60}.'
            )
        for path in listed:
            if not any(is_within(name, path) for name in self.names):
                depth = path.count(".") + 1
                known = {".".join(name.split(".")[:depth]).split("[")[0] for name in self.names}
                raise unknown("argument", path, sorted(known))
        return {name for name in self.names if any(is_within(name, path) for path in listed)}

    def batch_dims(self, parameters: set[str]) -> dict[str, list[str | None]]:
        """The names of the dims of the inputs that hold the batch.

        Those are the leaves of the argument `batch`, or else of all arguments. The first with two
        dims or more gives the batch's size, so that a key or a vector of statistics does not.
        """
        inputs = {
            name: type_
            for name, type_ in zip(self.names, self.types, strict=True)
            if name not in parameters and type_.shape and not is_key(type_.dtype)
        }
        inputs = {n: t for n, t in inputs.items() if is_within(n, "batch")} or inputs
        if not inputs:
            return {}
        size = min(inputs.values(), key=lambda type_: type_.ndim < 2).shape[0]
        batched = {name: type_ for name, type_ in inputs.items() if type_.shape[0] == size}
        tokens = [t.shape for t in batched.values() if t.ndim == 2 and t.dtype.kind in "iu"]
        dims: dict[str, list[str | None]] = {}
        for name, type_ in batched.items():
            dims[name] = ["batch", *[None] * (type_.ndim - 1)]
            if type_.shape in tokens[:1]:
                dims[name][1] = "sequence"
        return dims


def flatten(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    signature = signature_of(fn)
    positional = list(positional_names(signature, args, kwargs))
    keywords = [key for key in signature.parameters if key in kwargs]
    keywords += sorted(kwargs.keys() - keywords)
    trees = [*args, *(kwargs[key] for key in keywords)]
    roots = zip(trees, positional + keywords, strict=True)
    names = [name for tree, root in roots for name in leaf_names(tree, root)]
    leaves, structure = jax.tree_util.tree_flatten(trees)

    def call(*others: Any) -> Any:
        given = structure.unflatten(others)
        return fn(*given[: len(args)], **dict(zip(keywords, given[len(args) :], strict=True)))

    return Arguments(names, leaves, list(map(_abstract, names, leaves)), call)
