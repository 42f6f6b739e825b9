"""Programs that `torch.export` has made, as modules to capture."""

from __future__ import annotations

import contextlib
import importlib
import logging
import warnings
import weakref
import zipfile
from typing import Any

import torch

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
