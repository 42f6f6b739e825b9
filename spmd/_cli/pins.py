"""Pins from flags and files."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from spmd._core import ProcessMesh, ShardingError

_LARGEST_FILE = 16 << 20
Pin = tuple[str, str, Any]  # Where it was given, its key and its layout.


def add_arguments(parser: argparse.ArgumentParser) -> None:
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


def read(args: argparse.Namespace, mesh: ProcessMesh) -> dict[str, Any] | None:
    """None if the user gave neither flag."""
    given = [_parse_pin("--shard", text) for text in args.shard]
    if args.shardings is not None:
        given += _read_pins(args.shardings)
    return _collect(given, mesh) if given or args.shardings is not None else None
