"""Programs of `torch.export`: made from a module, or read from a file."""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import warnings
import zipfile
from typing import Any

import torch
from torch.utils import _pytree as pytree

from spmd._core import ShardingError, contains_spmd_rule
from spmd.torch._aten import aten


@functools.cache
def _decompositions() -> dict[Any, Any]:
    table = torch.export.default_decompositions()
    return {op: function for op, function in table.items() if op.namespace == "aten"}


def _detach_no_grad_results(root: torch.fx.GraphModule) -> None:
    """Decomposition inlines `torch.no_grad` blocks, and would let gradients through them."""
    wrapper = torch.ops.higher_order.wrap_with_set_grad_enabled
    for owner in root.modules():
        for node in getattr(getattr(owner, "graph", None), "nodes", ()):
            if node.target is not wrapper or node.args[0]:
                continue
            block = getattr(owner, node.args[1].target)
            end = block.graph.output_node()
            for result in end.all_input_nodes:
                with block.graph.inserting_before(end):
                    detached = block.graph.call_function(aten.detach.default, (result,))
                detached.meta = dict(result.meta)
                end.replace_input_with(result, detached)
            block.recompile()


def export(module: torch.nn.Module, args: Any, kwargs: Any) -> torch.export.ExportedProgram:
    # Export would merge two arguments that are one tensor, as input_ids and labels often are.
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda t: t.detach().clone(), (args, kwargs))
    # An op with a rule stays whole. One without is split, if PyTorch can, into simpler ones.
    table = {op: f for op, f in _decompositions().items() if not contains_spmd_rule(str(op))}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            program = torch.export.export(module, args, kwargs, strict=False)
            _detach_no_grad_results(program.graph_module)
            return program.run_decompositions(table)
    except Exception as error:
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        hint = " Pass use_cache=False." if "Cache" in str(error) else ""
        raise ShardingError(
            f"torch.export cannot capture {type(module).__name__}: {cause}{hint}"
        ) from error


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
            module = (
                program.module(check_guards=False)
                if torch.__version__ >= "2.9"
                else program.module()
            )
    except Exception as error:
        raise ShardingError(
            f"PyTorch cannot load {path}: {' '.join(str(error).split()):.200}"
        ) from error
    if program.example_inputs is None:
        raise ShardingError(f"{path} was saved without example inputs, which give the shapes.")
    return module, *program.example_inputs
