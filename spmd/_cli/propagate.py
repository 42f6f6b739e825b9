"""Lay out a whole model from a few pinned tensors."""

from __future__ import annotations

import argparse
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from spmd import models
from spmd._cli import values
from spmd._core import Collective, ProcessMesh, ShardingError
from spmd._graph.plan import Plan, propagate

EXAMPLE = (
    "spmd propagate gpt2 --mesh dp=2,tp=4\n"
    "  spmd propagate gpt2 --mesh tp=4 --shard '*.mlp.c_proj.weight=[tp,_]'"
)

_LARGEST_FILE = 16 << 20
Pin = tuple[str, str, Any]  # Where it was given, its key and its layout.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=f"one of: {', '.join(models.names())}")
    parser.add_argument("--mesh", required=True, help="axes and their sizes, such as dp=2,tp=4")
    parser.add_argument(
        "--shard",
        action="append",
        default=[],
        metavar="KEY=LAYOUT",
        help="pin the tensors that a name or glob matches; may be repeated "
        "(default: the model's own Megatron-style pins)",
    )
    parser.add_argument(
        "--shardings", metavar="FILE", help="pins as KEY=LAYOUT lines, or as a JSON object"
    )
    parser.add_argument("--batch", type=int, help="default: 8, or a multiple of the dp axis")
    parser.add_argument("--seq", type=int, help="default: the longest that the model takes")


def _parse_pin(place: str, text: str) -> Pin:
    key, equals, layout = (part.strip().strip("\"'") for part in text.rpartition("="))
    if not (key and equals):
        raise ShardingError(f'{place}: expected KEY=LAYOUT, such as "x=[dp,_]", got "{text}".')
    return place, key, layout


def _read_pins(path: str) -> Iterator[Pin]:
    try:
        with Path(path).open("rb") as file:
            raw = file.read(_LARGEST_FILE + 1)
        if len(raw) > _LARGEST_FILE:
            raise ValueError("it is over 16 MiB")
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        pairs = json.loads(text, object_pairs_hook=list) if text.lstrip()[:1] == "{" else None
    except (OSError, ValueError, RecursionError) as error:
        raise ShardingError(f"cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    if pairs is not None:
        yield from ((path, key, layout) for key, layout in pairs)
        return
    for number, line in enumerate(text.splitlines(), 1):
        if content := line.partition("#")[0].strip():
            yield _parse_pin(f"{path}, line {number}", content)


def _collect(pins: Iterable[Pin], mesh: ProcessMesh) -> dict[str, Any]:
    layouts: dict[str, Any] = {}
    for place, key, text in pins:
        try:
            layout = mesh._layout(text)
        except (ShardingError, TypeError) as error:
            raise ShardingError(f'{place}: "{key}": {error}') from None
        if layouts.setdefault(key, layout) != layout:
            raise ShardingError(f'{place}: "{key}" is pinned to both {layouts[key]} and {layout}.')
    return layouts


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
        groups[f"{c.kind} over {','.join(c.axes)}", size, _folded(c.node or "")].append(c)
    total = values.human_bytes(sum(c.bytes or 0 for c in plan.collectives))
    lines += ["", f"Collectives: {len(plan.collectives)}, sending {total} per device"]
    lines += values.table([(f"{len(g)} x", *key, g[0].reason) for key, g in groups.items()])
    fallbacks = ", ".join(plan.fallbacks) or "none"
    return "\n".join([*lines, "", f"Ops that have no rule and run replicated: {fallbacks}"])


def run(args: argparse.Namespace) -> tuple[Any, str]:
    mesh = values.parse_mesh(args.mesh)
    given = [_parse_pin("--shard", text) for text in args.shard]
    if args.shardings is not None:
        given += _read_pins(args.shardings)
    pins = _collect(given, mesh) if given or args.shardings is not None else None
    batch = math.lcm(8, values.mesh_json(mesh).get("dp", 1)) if args.batch is None else args.batch
    plan = propagate(models.load(args.model, batch, args.seq), mesh, pins)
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
