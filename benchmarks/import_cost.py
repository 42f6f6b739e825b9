"""`import spmd` beside `import numpy`: the best of 15 new processes each."""

from __future__ import annotations

from collections.abc import Iterator

from timing import Row, compared, run_python

_SCRIPT = """
import time
start = time.perf_counter()
import {}
seconds = time.perf_counter() - start
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print([seconds, int(peak.split()[1]) / 1e3])
"""


def measure() -> Iterator[Row]:
    runs = [
        [run_python("-c", _SCRIPT.format(name)) for name in ("numpy", "spmd")] for _ in range(15)
    ]
    (theirs, their_size), (ours, our_size) = (min(own) for own in zip(*runs, strict=True))
    yield compared("Import", "NumPy", theirs, ours)._replace(ratio=f"{ours / theirs:.2f}x its time")
    yield Row(
        "Import, memory",
        f"NumPy, {their_size:.0f} MB",
        f"{our_size:.0f} MB",
        f"{our_size - their_size:+.0f} MB",
    )
