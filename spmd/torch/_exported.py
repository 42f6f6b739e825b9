"""Programs that `torch.export` has made, as modules to capture."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import logging
import warnings
import weakref
import zipfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.fx._pytree import tree_flatten_spec
from torch.utils import _pytree as pytree

from spmd._core import ShardingError

_MODULES: weakref.WeakKeyDictionary[Any, torch.nn.Module] = weakref.WeakKeyDictionary()


def as_module(given: Any) -> Any:
    """An ExportedProgram's module, which shares its state. Anything else stays as it is."""
    if not isinstance(given, torch.export.ExportedProgram):
        return given
    if given not in _MODULES:
        _MODULES[given] = (
            given.module(check_guards=False) if torch.__version__ >= "2.9" else given.module()
        )
    return _MODULES[given]


@contextlib.contextmanager
def keeping_scopes(module: torch.nn.Module) -> Iterator[None]:
    """Has a graph module interpret its nodes, so that a capture of it keeps their scopes."""
    if not isinstance(module, torch.fx.GraphModule):
        yield
        return
    signature = inspect.signature(module.forward)

    def interpret(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        values = list(bound.arguments.values())
        if (spec := getattr(module, "_in_spec", None)) is not None:  # Its graph takes leaves.
            _, names = pytree.tree_unflatten([None] * spec.num_leaves, spec)
            keywords = {name: bound.arguments[name] for name in names}
            values = tree_flatten_spec((tuple(values[: len(values) - len(names)]), keywords), spec)
        with torch.fx.traceback.preserve_node_meta():
            result = torch.fx.Interpreter(module).run(*values, enable_io_processing=False)
        return module.graph.process_outputs(result)

    with mock.patch.object(module, "forward", interpret):
        yield


def load_exported(path: str) -> tuple[torch.nn.Module, Any, Any]:
    """The module, and its example args and kwargs."""
    if not zipfile.is_zipfile(path):
        raise ShardingError(f"{path} is not a whole .pt2 file, as torch.export.save writes them.")
    with contextlib.suppress(ImportError):  # It registers the types of its models' outputs.
        importlib.import_module("transformers.modeling_outputs")
    logging.getLogger("torch.export").setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), open(path, "rb") as file:
            warnings.simplefilter("ignore")
            program = torch.export.load(file)
            module = as_module(program)
    except Exception as error:
        raise ShardingError(
            f"PyTorch cannot load {path}: {' '.join(str(error).split()):.200}"
        ) from error
    if program.example_inputs is None:
        raise ShardingError(f"{path} was saved without example inputs, which give the shapes.")
    return module, *program.example_inputs
