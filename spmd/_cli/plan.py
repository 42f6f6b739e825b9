"""Choose the layouts that make a training step fastest within the memory."""

from __future__ import annotations

import argparse
from typing import Any

from spmd._cli import cluster, model, output, pins, values
from spmd._core import make_mesh
from spmd._plan.optimize import MOST_DEVICES, optimize
from spmd._plan.search import TIME_LIMIT
from spmd._report import terminal
from spmd._text.units import check_size

EXAMPLE = (
    "spmd plan llama3-8b --mesh dp=8,tp=8 --batch 16 --seq 8192 --out plan.json --html plan.html\n"
    "  spmd plan config.json --devices 64 --cluster a100"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model.add_arguments(parser, "one for each device")
    place = parser.add_mutually_exclusive_group(required=True)
    values.add_mesh(place, required=False)
    place.add_argument(
        "--devices", type=int, help="a number of devices, for which to choose the mesh too"
    )
    cluster.add_arguments(parser, "h100")
    pins.add_arguments(parser)
    parser.add_argument("--inference", action="store_true", help="plan the forward pass alone")
    parser.add_argument(
        "--time-limit",
        type=float,
        default=TIME_LIMIT,
        metavar="SECONDS",
        help="default: %(default).0f",
    )
    output.add_arguments(parser, saves=True)


def run(args: argparse.Namespace) -> tuple[Any, Any]:
    if args.mesh is None:
        check_size("--devices", args.devices, MOST_DEVICES)
    mesh = make_mesh(dp=args.devices, tp=1) if args.mesh is None else values.parse_mesh(args.mesh)
    machines, layouts = cluster.read(args), pins.read(args, mesh)
    output.check(args)
    graph = model.load(args, mesh.size, machines.precision, not args.inference)
    with terminal.progress("Planning", is_brief=True):
        plan = optimize(
            graph,
            args.devices or mesh,
            machines,
            None,
            not args.inference,
            layouts,
            time_limit=args.time_limit,
        )
        return output.finish(args, plan)
