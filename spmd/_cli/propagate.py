"""Lay out a whole model from a few pinned tensors."""

from __future__ import annotations

import argparse
import math
import re
from collections import defaultdict
from typing import Any

from spmd import models
from spmd._cli import pins, values
from spmd._core import Collective
from spmd._plan.plan import Plan, propagate

EXAMPLE = (
    "spmd propagate gpt2 --mesh dp=2,tp=4\n"
    "  spmd propagate gpt2 --mesh tp=4 --shard '*.mlp.c_proj.weight=[tp,_]'"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=f"one of: {', '.join(models.names())}")
    parser.add_argument("--mesh", required=True, help="axes and their sizes, such as dp=2,tp=4")
    pins.add_arguments(parser)
    parser.add_argument("--training", action="store_true", help="add the backward pass")
    parser.add_argument("--batch", type=int, help="default: 8, or a multiple of the dp axis")
    parser.add_argument("--seq", type=int, help="default: the longest that the model takes")


def _folded(name: str) -> str:
    """One name for the same tensor of every layer."""
    return re.sub(r"\.\d+(?=\.|$)", ".*", name)


def _summary(model: str, plan: Plan) -> str:
    lines = [f"{model} on mesh {plan.mesh}: {len(plan.graph.nodes)} ops"]
    for title in ("inputs", "parameters", "outputs"):
        specs = getattr(plan, title).items()
        folds = defaultdict(set)
        for name, spec in specs:
            folds[_folded(name)].add(str(spec))
        # Layers that differ are listed one by one.
        rows = {(_folded(n) if len(folds[_folded(n)]) == 1 else n): str(s) for n, s in specs}
        lines += ["", title.capitalize(), *values.table(list(rows.items()))]

    groups: dict[tuple[str, ...], list[Collective]] = defaultdict(list)
    for c in plan.collectives:
        size = values.human_bytes(c.bytes or 0)
        groups[c.phase, f"{c.kind} over {','.join(c.axes)}", size, _folded(c.node or "")].append(c)
    total = values.human_bytes(sum(c.bytes or 0 for c in plan.collectives))
    lines += ["", f"Collectives: {len(plan.collectives)}, sending {total} per device"]
    lines += values.table([(f"{len(g)} x", *key, g[0].reason) for key, g in groups.items()])
    fallbacks = ", ".join(plan.fallbacks) or "none"
    return "\n".join([*lines, "", f"Ops that have no rule and run replicated: {fallbacks}"])


def run(args: argparse.Namespace) -> tuple[Any, str]:
    mesh = values.parse_mesh(args.mesh)
    batch = math.lcm(8, values.mesh_json(mesh).get("dp", 1)) if args.batch is None else args.batch
    plan = propagate(
        models.load(args.model, batch, args.seq), mesh, pins.read(args, mesh), args.training
    )
    data = {
        "model": args.model,
        "mesh": values.mesh_json(mesh),
        **{
            title: {name: str(spec) for name, spec in getattr(plan, title).items()}
            for title in ("inputs", "parameters", "outputs")
        },
        "collectives": [values.collective_json(c) for c in plan.collectives],
        "fallbacks": plan.fallbacks,
    }
    return data, _summary(args.model, plan)
