"""Draw which rank holds which block of a tensor."""

from __future__ import annotations

import argparse
from typing import Any

from spmd._cli import values
from spmd._report.picture import draw

EXAMPLE = "spmd draw 'f32[8@dp,12@tp]' --mesh dp=2,tp=4"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("spec", metavar="SPEC", help="a tensor and its layout")
    values.add_mesh(parser)


def run(args: argparse.Namespace) -> tuple[Any, str]:
    spec = values.parse_mesh(args.mesh).spec(args.spec)
    text = repr(draw(spec))
    return {"spec": str(spec), "picture": text}, text
