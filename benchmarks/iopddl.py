"""Runs the planner's solver on a problem of the IOPDDL contest (google/iopddl).

    python benchmarks/iopddl.py ../shared/iopddl/B.json.gz --seconds 60

The last line holds the chosen indices as a JSON list, which is empty if none were found that fit.
The seconds include reading the file.
"""

from __future__ import annotations

import argparse
import gzip
import json
import sys
import time
from pathlib import Path
from typing import Any

from spmd import _core


def read(path: Path) -> dict[str, Any]:
    data = path.read_bytes()
    problem: dict[str, Any] = json.loads(
        gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data
    )["problem"]
    return problem


def exact_cost(problem: dict[str, Any], choices: list[int]) -> int:
    nodes, edges = problem["nodes"]["costs"], problem["edges"]
    cost: int = sum(costs[choice] for costs, choice in zip(nodes, choices, strict=True))
    for (first, second), costs in zip(edges["nodes"], edges["costs"], strict=True):
        cost += costs[choices[first] * len(nodes[second]) + choices[second]]
    return cost


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--seconds", type=float, default=60)
    args = parser.parse_args()
    try:
        problem = read(args.file)
        nodes, edges = problem["nodes"], problem["edges"]
        tables = _core.Problem(
            nodes["costs"],
            nodes["intervals"],
            nodes["usages"],
            edges["nodes"],
            edges["costs"],
            problem.get("usage_limit"),
        )
    except (OSError, EOFError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{args.file} is not a contest problem: {error!s:.200}")

    reading = time.monotonic() - start
    choices, _, bound = tables.solve(max(0.0, 0.97 * args.seconds - 1.5 * reading - 0.3), 0.0)
    if choices is None:
        print("no assignment was found that fits the limit")
    else:
        print(f"cost {exact_cost(problem, choices):,}, lower bound {bound:,.0f}")
    print(json.dumps(choices or []))
    return int(choices is None)


if __name__ == "__main__":
    sys.exit(main())
