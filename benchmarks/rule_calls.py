"""Rule calls from Python beside Paddle's, in one process.

The calls are the recorded ones to which Paddle gives a sound, flat and even answer. Both engines
get the same arguments, built beforehand, and take turns; each one's best round counts. For calls
never seen before, every size above 1 is multiplied by a number that is used only once.
"""

from __future__ import annotations

import json
import runpy
from collections.abc import Iterator
from typing import Any

from timing import SHARED, Calls, Row, compared, seconds_per_call

ROUNDS, REPEATS = 18, 20


def _scaled(value: Any, factor: int) -> Any:
    if isinstance(value, list):
        return [_scaled(item, factor) for item in value]
    if isinstance(value, dict):
        scale = lambda sizes: [n * factor if n > 1 else n for n in sizes]  # noqa: E731
        return {key: scale(v) if key == "shape" else _scaled(v, factor) for key, v in value.items()}
    return value


def measure() -> Iterator[Row]:
    replay = runpy.run_path(str(SHARED / "paddle/replay.py"))
    lines = (SHARED / "paddle/calls.jsonl").read_text().splitlines()
    plain = [call for call in map(json.loads, lines) if replay["is_plain"](call)]
    core = [call for call in plain if call["op"] in replay["CORE_OPS"]]
    engines = [replay["load_engine"](name) for name in ("paddle", "spmd")]

    def prepared(engine: Any, calls: list[Any]) -> Calls:
        pairs = (replay["prepare"](engine, call) for call in calls)
        return [(method, tuple(arguments)) for method, arguments in pairs]

    for work, calls in (("matmul, embedding and cross-entropy", core), ("49 ops", plain)):
        batches = [list(prepared(engine, calls)) * REPEATS for engine in engines]
        rounds = [[seconds_per_call(batch) for batch in batches] for _ in range(ROUNDS)]
        yield compared(
            f"A rule call, repeated: {work}", "Paddle", *map(min, zip(*rounds, strict=True))
        )

    rounds = []
    for first in range(2, 2 + 5 * ROUNDS, 5):
        fresh = [_scaled(call, factor) for factor in range(first, first + 5) for call in core]
        rounds.append([seconds_per_call(prepared(engine, fresh)) for engine in engines])
    yield compared("A rule call, never seen before", "Paddle", *map(min, zip(*rounds, strict=True)))
