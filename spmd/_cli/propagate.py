"""Lay out a whole model from a few pinned tensors, or from Megatron's."""

from __future__ import annotations

import argparse
import math
from typing import Any

from spmd._cli import cluster, model, output, pins, values
from spmd._plan.propagate import propagate
from spmd._report import facts

EXAMPLE = (
    "spmd propagate gpt2 --mesh dp=2,tp=4\n"
    "  spmd propagate gpt2 --mesh tp=4 --shard '*.mlp.c_proj.weight=[tp,_]'"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model.add_arguments(parser, "8, or a multiple of the dp axis")
    values.add_mesh(parser)
    pins.add_arguments(parser)
    parser.add_argument("--training", action="store_true", help="add the backward pass")
    cluster.add_arguments(parser, "h100")
    output.add_arguments(parser, saves=True)


def run(args: argparse.Namespace) -> tuple[Any, Any]:
    mesh, machines = values.parse_mesh(args.mesh), cluster.read(args)
    layouts = pins.read(args, mesh)
    output.check(args)
    batch = math.lcm(8, facts.mesh(mesh).get("dp", 1))
    graph = model.load(args, batch, machines.precision, args.training)
    return output.finish(args, propagate(graph, mesh, layouts, args.training, cluster=machines))
