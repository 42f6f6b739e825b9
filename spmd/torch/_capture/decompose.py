"""Has PyTorch turn an exported program's ops into pure ones, and split those that have no rule.

`run_decompositions` lists all of PyTorch's composite ops and overrides the kernels of each, which
takes longer than tracing a small model. Most overrides put an op's own kernel in its place. Here
the list is made once, and those overrides are left out for the ops that the program does not call.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.export import exported_program

from spmd._core import contains_spmd_rule

Table = dict[Any, Callable[..., Any]]

# PyTorch's private steps, with their parameters. If a release changes one, the public call is used.
_STEPS = {
    "_disable_prexisiting_fake_mode": ["fn"],
    "_split_decomp_table_to_cia_and_python_decomp": ["decomp_table"],
    "_decompose_exported_program": [
        "ep",
        "cia_to_decomp",
        "python_decomp_table",
        "joint_loss_index",
        "decompose_custom_triton_ops",
    ],
}
_KNOWN_NAMESPACES = ("aten", "spmd", "higher_order")  # None gains composite ops after import.


@functools.cache
def _has_known_steps() -> bool:
    steps = [getattr(exported_program, name, None) for name in _STEPS]
    found = [step and list(inspect.signature(step).parameters) for step in steps]
    return found == list(_STEPS.values())


@functools.cache
def _aten_decompositions() -> Table:
    table = torch.export.default_decompositions()
    return {op: function for op, function in table.items() if op.namespace == "aten"}


@functools.lru_cache(maxsize=1)  # A new rule changes the argument.
def _composite_and_other(split_ops: frozenset[Any]) -> tuple[Table, Table]:
    table = {op: f for op, f in _aten_decompositions().items() if op in split_ops}
    composite, other = exported_program._split_decomp_table_to_cia_and_python_decomp(table)
    return composite, other


def _is_own_kernel(op: Any, function: Callable[..., Any]) -> bool:
    return isinstance(function, functools.partial) and function.keywords.get("kernel") is op


def _called_ops(program: Any) -> set[Any]:
    modules = (m for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule))
    return {n.target for m in modules for n in m.graph.nodes if n.op == "call_function"}


def _interpret_autocast_blocks(program: Any) -> None:
    """A block that is simply called gives all its nodes the call's metadata, in place of theirs."""
    wrapper = torch.ops.higher_order.wrap_with_autocast
    for owner in program.graph_module.modules():
        is_graph = isinstance(owner, torch.fx.GraphModule)
        for node in owner.graph.find_nodes(op="call_function", target=wrapper) if is_graph else ():
            block = owner.get_submodule(node.args[4].target)
            block.forward = torch.fx.Interpreter(block).run


def decompose(program: Any) -> Any:
    _interpret_autocast_blocks(program)
    table = {op: f for op, f in _aten_decompositions().items() if not contains_spmd_rule(str(op))}
    called = _called_ops(program)
    namespaces = {getattr(op, "namespace", "aten") for op in called}
    if not _has_known_steps() or not namespaces.issubset(_KNOWN_NAMESPACES):
        return program.run_decompositions(table)
    composite, other = _composite_and_other(frozenset(table))
    needed = {op: f for op, f in composite.items() if op in called or not _is_own_kernel(op, f)}
    run = exported_program._disable_prexisiting_fake_mode(
        exported_program._decompose_exported_program
    )
    return run(
        program,
        cia_to_decomp=needed,
        python_decomp_table=dict(other),
        joint_loss_index=None,
        decompose_custom_triton_ops=False,
    )
