"""The cheapest strategy for a matmul beside DTensor's, on the placements that its script samples.

`spmd.infer` has no cache, and each call has sizes of its own. The figure is the median case.
"""

from __future__ import annotations

import itertools
import random
import statistics
from collections.abc import Iterator

import spmd
from timing import SHARED, Row, compared, run_python, seconds_per_call


def measure() -> Iterator[Row]:
    for peer in run_python(SHARED / "peers/dtensor_baseline.py")["meshes"]:
        mesh = spmd.make_mesh(**dict(zip("abc", peer["mesh"], strict=False)))
        layouts = [
            [
                next((f"@{axis}" for axis, cut in zip("abc", cuts, strict=False) if cut == dim), "")
                for dim in (0, 1)
            ]
            for cuts in itertools.product((None, 0, 1), repeat=mesh.ndim)
            if cuts.count(0) <= 1 and cuts.count(1) <= 1
        ]
        pairs, cases = list(itertools.product(layouts, repeat=2)), []
        for pair in random.Random(0).sample(pairs, min(20, len(pairs))):
            calls = [
                (
                    spmd.infer,
                    (
                        "aten.mm",
                        *(mesh.spec(f"f32[{n}{rows}, {n}{columns}]") for rows, columns in pair),
                    ),
                )
                for n in range(4096, 4096 + 8 * 2500, 8)
            ]
            cases.append(min(seconds_per_call(calls[start::5]) for start in range(5)))
        yield compared(
            f"The cheapest matmul strategy, {mesh.ndim}-D mesh",
            "DTensor",
            peer["uncached_us"] * 1e-6,
            statistics.median(cases),
        )
