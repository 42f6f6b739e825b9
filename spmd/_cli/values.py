"""Reads meshes and op calls as users type them."""

from __future__ import annotations

import argparse
import ast
import re
from typing import Any

from spmd._core import ProcessMesh, ShardingError, SpmdRule, make_mesh


def add_mesh(parser: Any, required: bool = True) -> None:
    parser.add_argument("--mesh", required=required, help="axes and their sizes, such as dp=2,tp=4")


def parse_mesh(text: str) -> ProcessMesh:
    sizes: dict[str, int] = {}
    for item in text.strip().strip("()").rstrip(", ").split(","):
        match = re.fullmatch(r"\s*(\S+?)\s*=\s*(-?[0-9]{1,30})\s*", item)
        if match is None:
            raise ShardingError(f'--mesh takes axes such as "dp=2,tp=4", got "{text}".')
        if match[1] in sizes:
            raise ShardingError(f'--mesh names the axis "{match[1]}" twice.')
        sizes[match[1]] = int(match[2])
    return make_mesh(**sizes)


def _parse_value(text: str, mesh: ProcessMesh) -> Any:
    if re.match(r"\s*[\w?]+\s*\[", text):
        return mesh.spec(text)
    words = {"true": True, "false": False, "none": None}
    if text.strip().lower() in words:
        return words[text.strip().lower()]
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, MemoryError, RecursionError):
        # Brackets can only have been meant as a spec, whose reader says what is wrong.
        return mesh.spec(text) if "[" in text else text.strip()


def add_call_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "arguments",
        nargs="*",
        metavar="ARG",
        help="a spec such as 'f32[8@dp,16]', an attr's value, or NAME=VALUE",
    )
    parser.add_argument(
        "--attr", action="append", default=[], metavar="NAME=VALUE", help="an attr; may be repeated"
    )


def parse_call(
    args: argparse.Namespace, rule: SpmdRule, mesh: ProcessMesh
) -> tuple[list[Any], dict[str, Any]]:
    """An op's positional and keyword arguments. Specs in a row fill a parameter that is a list."""
    positional: list[Any] = []
    keywords = {}
    for text in (*args.arguments, *args.attr):
        if match := re.fullmatch(r"\s*(\w+)\s*=(.*)", text, re.DOTALL):
            keywords[match[1]] = _parse_value(match[2], mesh)
        elif text in args.attr:
            raise ShardingError(f'--attr takes NAME=VALUE, got "{text}".')
        else:
            positional.append(_parse_value(text, mesh))
    for index, (_, kind, _) in enumerate(rule._params):
        if kind == "Tensor[]":
            end = index
            while end < len(positional) and hasattr(positional[end], "layout"):
                end += 1
            positional[index:end] = [positional[index:end]]
    return positional, keywords
