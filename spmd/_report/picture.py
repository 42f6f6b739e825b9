"""Which rank holds which block of a tensor."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from spmd._core import DistTensorSpec, ShardingError
from spmd._interop import spec_of

_MOST_ROWS, _MOST_COLUMNS, _MOST_RUNS = 16, 8, 1 << 20


def _format_ranks(ranks: Sequence[int]) -> str:
    steps = {b - a for a, b in itertools.pairwise(ranks)}
    if len(ranks) > 2 and steps == {1}:
        return f"{ranks[0]}-{ranks[-1]}"
    return ",".join(map(str, ranks if len(ranks) <= 4 else [*ranks[:2], "..", ranks[-1]]))


class Picture:
    """A grid of blocks and the ranks that hold each: text, or HTML in a notebook."""

    def __init__(self, spec: DistTensorSpec) -> None:
        mesh, dims = spec._mesh, sorted({dim for dim, _, _ in spec._cuts})
        if -1 in spec.shape:
            raise ShardingError(f"draw: {spec} has an unknown size, so its blocks are not known.")
        if mesh.size + sum(blocks * mesh.size for _, _, blocks in spec._cuts) > _MOST_RUNS:
            raise ShardingError(f"draw: {spec} has too many blocks to draw; try a smaller mesh.")
        holders: dict[int, dict[tuple[int, int], set[int]]] = {
            dim: defaultdict(set) for dim in dims
        }
        for rank in mesh.process_ids:
            runs = spec._runs(rank)
            for dim, run in [(d, r) for d in dims for r in runs[d] if r[1]]:
                holders[dim][run].add(rank)

        # The last of several cut dims runs across, as does a matrix's only one if it is the last.
        across = dims[-1:] if len(dims) > 1 or dims == [spec.ndim - 1] else []
        down = dims[: len(dims) - len(across)]
        self._is_abridged = False

        def bands(own: list[int], most: int) -> list[tuple[str, set[int]]]:
            found = list(
                itertools.islice(itertools.product(*(sorted(holders[d]) for d in own)), most + 1)
            )
            self._is_abridged |= len(found) > most
            return [
                (
                    ", ".join(f"{start}:{start + length}" for start, length in runs) or "all",
                    set(mesh.process_ids).intersection(
                        *(holders[d][r] for d, r in zip(own, runs, strict=True))
                    ),
                )
                for runs in found[:most]
            ]

        rows, columns = bands(down, _MOST_ROWS), bands(across, _MOST_COLUMNS)
        corner = " \\ ".join(f"dim {', '.join(map(str, own))}" for own in (down, across) if own)
        self._grid = [[corner, *(label for label, _ in columns)]]
        self._grid += [
            [label, *(_format_ranks(sorted(ranks & c)) for _, c in columns)]
            for label, ranks in rows
        ]
        self._title = f"{spec} on mesh {mesh}: the ranks that hold each block"
        self._notes = ["Only the first blocks are shown."] * self._is_abridged
        for axis, op in spec.partial.items():
            self._notes.append(
                f"Along {mesh.dim_names[axis]}, each rank holds one term of a pending {op}."
            )

    def __repr__(self) -> str:
        label, *widths = (max(map(len, column)) for column in zip(*self._grid, strict=True))
        rule = f"{'':{label}} +{'+'.join('-' * (width + 2) for width in widths)}+"
        lines = [self._title]
        for row in self._grid:
            bar = " " if row is self._grid[0] else "|"
            cells = f" {bar} ".join(map(str.center, row[1:], widths))
            lines += [f"{row[0]:>{label}} {bar} {cells} {bar}".rstrip(), rule]
        return "\n".join([*lines, *self._notes])

    def _repr_html_(self) -> str:
        from html import escape

        hues: dict[str, int] = {}

        def cell(text: str) -> str:
            hue = hues.setdefault(text, len(hues) * 137 % 360)
            style = f"background:hsl({hue},60%,82%);color:#111;padding:.8em 1.2em;text-align:center"
            return f'<td style="{style}">{text}</td>'

        head = "".join(f"<th>{escape(text)}</th>" for text in self._grid[0])
        body = "".join(
            f"<tr><th>{label}</th>{''.join(map(cell, row))}</tr>" for label, *row in self._grid[1:]
        )
        caption = escape(" ".join([f"{self._title}.", *self._notes]))
        return f"<table><caption>{caption}</caption><tr>{head}</tr>{body}</table>"


def draw(tensor: Any) -> Picture:
    """A picture of which rank holds which block, for a spec or anything that `spec_of` takes."""
    return Picture(tensor if isinstance(tensor, DistTensorSpec) else spec_of(tensor))
