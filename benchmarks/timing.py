"""What the benchmarks share."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

SHARED = Path(os.environ.get("SPMD_SHARED") or Path(__file__).resolve().parents[2] / "shared")
Calls = Sequence[tuple[Callable[..., Any], tuple[Any, ...]]]
_PEAK_MB = """
def peak_mb():
    line = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
    return int(line.split()[1]) * 1024 / 1e6
"""


class Row(NamedTuple):
    work: str
    peer: str
    ours: str
    ratio: str


def seconds_per_call(calls: Calls) -> float:
    """CPU time."""
    start = time.process_time()
    for function, args in calls:
        function(*args)
    return (time.process_time() - start) / len(calls)


def run_python(*args: object) -> Any:
    """The JSON on the last line that a new process prints."""
    done = subprocess.run(
        [sys.executable, *map(str, args)], capture_output=True, text=True, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def run_script(script: str) -> Any:
    """The same for a script, which may call `peak_mb()` for the most memory that it has held."""
    return run_python("-c", _PEAK_MB + script)


def compared(work: str, peer: str, theirs: float, ours: float) -> Row:
    def text(seconds: float) -> str:
        unit, size = next(
            (u, s) for u, s in (("us", 1e-6), ("ms", 1e-3), ("s", 1)) if seconds < 1e3 * s or s == 1
        )
        return f"{seconds / size:.3g} {unit}"

    return Row(
        work,
        f"{peer}, {text(theirs)}",
        text(ours),
        f"{theirs / ours:,.{1 if theirs < 100 * ours else 0}f}x",
    )
