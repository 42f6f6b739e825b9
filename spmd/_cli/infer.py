"""Show the cheapest way to run one op."""

from __future__ import annotations

import argparse
from typing import Any

from spmd import _core
from spmd._cli import values
from spmd._report import facts

EXAMPLE = "spmd infer matmul 'bf16[8@dp,512,1024]' 'bf16[1024,4096@tp]' --mesh dp=2,tp=4"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", metavar="OP", help="an op's name; `spmd rules` lists them")
    values.add_call_arguments(parser)
    values.add_mesh(parser)


def run(args: argparse.Namespace) -> tuple[Any, str]:
    mesh = values.parse_mesh(args.mesh)
    positional, attrs = values.parse_call(args, _core.get_spmd_rule(args.op), mesh)
    result = _core.infer(args.op, *positional, **{**attrs, "mesh": mesh})
    data = {
        "op": args.op,
        "mesh": facts.mesh(mesh),
        "inputs": [str(spec) for spec in result.inputs],
        "outputs": [str(spec) for spec in result.outputs],
        "collectives": [facts.collective(c) for c in result.collectives],
    }
    return data, str(result)
