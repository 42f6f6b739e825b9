"""`import spmd` beside `import numpy`: the best of 15 new processes each."""

from __future__ import annotations

from collections.abc import Iterator

from timing import Row, compared, run_script

_SCRIPT = """
import time
start = time.perf_counter()
import {}
seconds = time.perf_counter() - start
print([seconds, peak_mb()])
"""


def measure() -> Iterator[Row]:
    runs = [[run_script(_SCRIPT.format(name)) for name in ("numpy", "spmd")] for _ in range(15)]
    (theirs, their_size), (ours, our_size) = (min(own) for own in zip(*runs, strict=True))
    yield compared("Import", "NumPy", theirs, ours)._replace(ratio=f"{ours / theirs:.2f}x its time")
    yield Row(
        "Import, memory",
        f"NumPy, {their_size:.0f} MB",
        f"{our_size:.0f} MB",
        f"{our_size - their_size:+.0f} MB",
    )
