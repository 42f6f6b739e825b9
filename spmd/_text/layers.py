"""Names that differ only in a layer's number."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import TypeVar

_Row = TypeVar("_Row", bound=Hashable)
_NUMBER = re.compile(r"(?:(?<=\.)|^)[0-9]+(?=\.|$)")


def fold(rows: Iterable[tuple[str, _Row]]) -> list[tuple[str, _Row, int]]:
    """Joins equal rows whose names differ only in the layer's number, as in "layers.0-31.weight".

    Gives each name with its row and count.
    """
    groups: dict[tuple[str, str | None, _Row], list[int]] = defaultdict(list)
    for name, row in rows:
        if match := _NUMBER.search(name):
            groups[name[: match.start()], name[match.end() :], row].append(int(match[0]))
        else:
            groups[name, None, row].append(0)
    return [
        (start if end is None else f"{start}{_ranges(numbers)}{end}", row, len(numbers))
        for (start, end, row), numbers in groups.items()
    ]


def fold_names(names: Iterable[str]) -> str:
    return ", ".join(name for name, _, _ in fold((name, None) for name in names))


def _ranges(numbers: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    parts = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    if len(parts) > 4:
        parts[2:-1] = [".."]
    return parts[0] if len(parts) == 1 else f"{{{','.join(parts)}}}"
