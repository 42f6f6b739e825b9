"""How costs grow with ranks, layers and distinct calls. The peer is the smaller case.

A model is propagated and planned in a new process, after a one-layer model has loaded the code. The
best of five such processes counts. Doing it again is timed too, since a small model then finds its
memory still in the allocator and the CPU's caches, and a large one does not.
"""

from __future__ import annotations

from collections.abc import Iterator

import spmd
from timing import Row, compared, run_script, seconds_per_call

_LAYERS = """
import time, spmd
from spmd.models._catalog import HYBRIDS
mesh, before = spmd.make_mesh(dp=8, tp=8), peak_mb()
def seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start
def model(layers):
    return spmd.models.hybrid("*-" * layers, HYBRIDS["llama3-8b"][1], 16, 8192)
spmd.propagate(model(1), mesh, training=True)
layers = {}
graph = model(layers)
first, *again = (seconds(lambda: spmd.propagate(graph, mesh, training=True)) for _ in range(4))
spmd.optimize(model(1), mesh)
planning = seconds(lambda: spmd.optimize(graph, mesh, memory=layers * 1e9))
print([first, min(again), planning, peak_mb() - before])
"""
_CALLS = """
import spmd
mesh, rule, sizes = spmd.make_mesh(a=2, b=4), spmd.get_spmd_rule("matmul"), []
y = mesh.spec("f32[16, 16@b]")
for n in range(1, 10_000_001):
    x = mesh.spec(f"f32[{2 * n}@({n},a), 16]")
    rule.infer_forward(x, y), spmd.infer("matmul", x, y)
    if n in (100_000, 10_000_000):
        sizes.append(peak_mb())
print(sizes)
"""


def _grown(work: str, peer: str, small: float, large: float) -> Row:
    return compared(work, peer, small, large)._replace(ratio=f"{large / small:.2f}x as long")


def measure() -> Iterator[Row]:
    times = []
    for mesh in (spmd.make_mesh(a=2, b=4), spmd.make_mesh(a=256, b=512)):
        call = (
            spmd.infer,
            ("matmul", mesh.spec("f32[4096@a, 4096@b]"), mesh.spec("f32[4096, 4096@b]")),
        )
        times.append(min(seconds_per_call([call] * 5000) for _ in range(9)))
    yield _grown("A rule call on 131,072 ranks", "8 ranks", *times)

    runs = [[run_script(_LAYERS.format(layers)) for layers in (32, 320)] for _ in range(5)]
    few, many = (list(map(min, *case)) for case in zip(*runs, strict=True))
    yield _grown("Propagating 320 layers", "32 layers", few[0], many[0])
    yield _grown("The same, again", "32 layers", few[1], many[1])
    yield _grown("Planning 320 layers", "32 layers", few[2], many[2])
    yield Row(
        "Memory for both",
        f"32 layers, {few[3]:.0f} MB",
        f"{many[3]:.0f} MB",
        f"{many[3] / few[3]:.1f}x as much",
    )
    early, late = run_script(_CALLS)
    yield Row(
        "Memory after 10 million distinct calls",
        f"100,000 calls, {early:.0f} MB",
        f"{late:.0f} MB",
        f"{late - early:+.1f} MB",
    )
