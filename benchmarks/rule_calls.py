"""Times rule calls from Python beside Paddle's, in one process.

    pip install paddlepaddle==3.3.1
    python benchmarks/rule_calls.py [--ops core|all] [--shared DIR]

The calls are the recorded ones to which Paddle gives a sound, flat and even answer. Both engines
get the same arguments, built beforehand, and take turns; each one's best round counts.
"""

from __future__ import annotations

import argparse
import json
import runpy
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROUNDS, REPEATS = 7, 20
Prepared = list[tuple[Callable[..., Any], tuple[Any, ...]]]


def seconds_per_call(calls: Prepared) -> float:
    start = time.process_time()
    for _ in range(REPEATS):
        for method, args in calls:
            method(*args)
    return (time.process_time() - start) / (REPEATS * len(calls))


def main() -> None:
    parser = argparse.ArgumentParser(description="Times rule calls beside Paddle's.")
    parser.add_argument("--ops", choices=("core", "all"), default="core")
    parser.add_argument("--shared", type=Path, default=Path(__file__).parents[2] / "shared")
    args = parser.parse_args()
    folder = args.shared / "paddle"
    if not folder.is_dir():
        sys.exit(f"The recorded calls are not in {folder}; pass --shared.")

    replay = runpy.run_path(str(folder / "replay.py"))
    calls = [
        call
        for call in map(json.loads, (folder / "calls.jsonl").read_text().splitlines())
        if replay["is_plain"](call) and (args.ops == "all" or call["op"] in replay["CORE_OPS"])
    ]
    prepared: dict[str, Prepared] = {}
    for name in ("paddle", "spmd"):
        engine = replay["load_engine"](name)
        pairs = (replay["prepare"](engine, call) for call in calls)
        prepared[name] = [(method, tuple(arguments)) for method, arguments in pairs]

    rounds = [{n: seconds_per_call(c) for n, c in prepared.items()} for _ in range(ROUNDS)]
    best = {name: min(each[name] for each in rounds) for name in prepared}
    result = {f"{name}_us": round(seconds * 1e6, 2) for name, seconds in best.items()}
    ratio = round(best["paddle"] / best["spmd"], 1)
    print(json.dumps({"ops": args.ops, "calls": len(calls), **result, "ratio": ratio}))


if __name__ == "__main__":
    main()
