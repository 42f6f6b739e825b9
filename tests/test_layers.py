"""No layer uses one that docs/architecture.md lists below it."""

import ast
import re

from support.shared import ROOT


def depths():
    """Each folder's or module's row in the table of layers."""
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    names = (re.findall(r"`((?:csrc|spmd)/\w+)", row) for row in rows)
    return {name: depth for depth, row in enumerate(names) for name in row}


def python_uses(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module == "spmd":
            yield from (f"spmd/{alias.name}" for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("spmd."):
            yield f"spmd/{node.module.split('.')[1]}"


def cpp_uses(path):
    return re.findall(r'#include "(\w+)/', path.read_text())


def uses():
    for path in (ROOT / "csrc").rglob("*.*"):
        yield from ((path, f"csrc/{folder}") for folder in cpp_uses(path))
    for path in (ROOT / "spmd").rglob("*.py"):
        if path.parent != ROOT / "spmd" or not path.name.startswith("__"):
            yield from ((path, name) for name in python_uses(path) if name != "spmd/_core")


def test_no_layer_uses_a_later_one():
    depth, upward = depths(), []
    for path, used in uses():
        own = "/".join(path.relative_to(ROOT).with_suffix("").parts[:2])
        if used != own and depth[used] >= depth[own]:
            upward.append(f"{path.relative_to(ROOT)} uses {used}")

    assert upward == []


def test_only_the_bindings_know_of_python():
    knowing = {
        path.parent.name
        for path in (ROOT / "csrc").rglob("*.*")
        if re.search(r"#include <(pybind11|Python)", path.read_text())
    }

    assert knowing == {"bindings"}
