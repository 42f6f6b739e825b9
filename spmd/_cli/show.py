"""Show a stored plan, or why one of its tensors lies as it does."""

from __future__ import annotations

import argparse
from typing import Any

from spmd._cli import output
from spmd._plan.plan import load_plan
from spmd._report.picture import draw

EXAMPLE = "spmd show plan.json\n  spmd show plan.json --explain '*.q_proj.weight'"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plan", metavar="PLAN", help="a file from `spmd plan --out`")
    about = parser.add_mutually_exclusive_group()
    about.add_argument(
        "--explain", metavar="NAME", help="explain the tensors that a name or glob matches"
    )
    about.add_argument(
        "--draw", metavar="NAME", help="draw which rank holds which block of a tensor"
    )
    output.add_arguments(parser, saves=False)


def run(args: argparse.Namespace) -> tuple[Any, Any]:
    plan = load_plan(args.plan)
    output.check(args)
    if args.explain is None and args.draw is None:
        return output.finish(args, plan)
    name = (args.draw if args.explain is None else args.explain).strip()
    text = repr(draw(plan[name])) if args.explain is None else plan.explain(name)
    if args.html:
        output.finish(args, plan)
    return {"name": name, "picture" if args.explain is None else "explanation": text}, text
