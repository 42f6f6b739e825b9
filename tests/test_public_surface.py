"""Released names and signatures may gain entries, and never lose or change one.

To record additions: python tests/test_public_surface.py > tests/files/public-surface.txt
"""

import ast
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import spmd
from spmd._cli.main import build_parser

MODULES = ("spmd", "spmd.ops", "spmd.nn", "spmd.models", "spmd.torch", "spmd.jax")
MADE_BY_FUNCTIONS = ("DistTensor", "Graph", "Plan", "RuleReport")
STUBS = ast.parse(Path(spmd.__file__).with_name("_core.pyi").read_text())


def parameters(function):
    signature = inspect.signature(function)
    plain = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(signature.replace(parameters=plain, return_annotation=signature.empty))


def stubbed(*path):
    """The parameters of a compiled function, which has none to inspect."""
    scope = STUBS
    for name in path:
        scope = next((node for node in scope.body if getattr(node, "name", None) == name), None)
        if scope is None:
            return ""
    if not isinstance(scope, ast.FunctionDef) or any(
        ast.unparse(d) == "property" for d in scope.decorator_list
    ):
        return ""
    for argument in (node for node in ast.walk(scope.args) if isinstance(node, ast.arg)):
        argument.annotation = None
    return f"({ast.unparse(scope.args)})"


def describe(value, *path):
    if inspect.isfunction(value) or inspect.ismethod(value):
        return parameters(value)
    return "" if path[0] in ("Cluster", "Graph", "Plan") else stubbed(*path)


def surface():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            value = getattr(module, name)
            yield f"{module.__name__}.{name}{describe(value, name)}"
            if inspect.isclass(value) and not issubclass(value, Exception):
                members = [m for m in dir(value) if not m.startswith("_")]
                for member in ["__init__"] * (name not in MADE_BY_FUNCTIONS) + members:
                    details = describe(getattr(value, member), name, member)
                    yield f"{module.__name__}.{name}.{member}{details}"
    for command, parser in build_parser()._subparsers._group_actions[0].choices.items():
        yield " ".join(
            [
                "spmd",
                command,
                *(a.option_strings[-1] if a.option_strings else a.metavar for a in parser._actions),
            ]
        )


def test_the_public_names_and_signatures_are_the_recorded_ones():
    for framework in ("torch", "jax"):
        pytest.importorskip(framework)

    assert (
        list(surface())
        == (Path(__file__).parent / "files/public-surface.txt").read_text().splitlines()
    )


def test_importing_and_planning_load_no_framework():
    code = "import sys, spmd; spmd.optimize(spmd.models.load('gpt2'), 2); print(*sys.modules)"

    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()

    assert {"torch", "jax", "paddle", "transformers", "rich"}.isdisjoint(loaded)


if __name__ == "__main__":
    print(*surface(), sep="\n")
