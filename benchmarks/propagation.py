"""Propagation over 32 Llama layers beside Shardy's pipeline, in median CPU time for each op.

Both have the batch over dp=2 and all weights pinned as Megatron does over tp=4.
Tracing is not timed.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator

import spmd
from timing import SHARED, Row, compared, run_python, seconds_per_call


def megatron_pins() -> dict[str, str]:
    pins = {"input_ids": "[dp, _]", "labels": "[dp, _]", "*norm.weight": "[_]"}
    pins |= {
        f"*{name}.weight": "[tp, _]"
        for name in (
            "q_proj",
            "k_proj",
            "v_proj",
            "gate_proj",
            "up_proj",
            "embed_tokens",
            "lm_head",
        )
    }
    return pins | {f"*{name}.weight": "[_, tp]" for name in ("o_proj", "down_proj")}


def measure() -> Iterator[Row]:
    peer = run_python(SHARED / "peers/shardy_baseline.py")["sdy-propagation-pipeline"]
    graph, mesh = spmd.models.load("llama3-8b", 8, 2048), spmd.make_mesh(dp=2, tp=4)
    call = spmd.propagate, (graph, mesh, megatron_pins())
    ours = statistics.median(seconds_per_call([call] * 5) for _ in range(15))
    yield compared(
        "Propagation, for each op", "Shardy", peer["us_per_op"] * 1e-6, ours / len(graph.nodes)
    )
    yield compared("Propagation, all 32 layers", "Shardy", peer["ms"] * 1e-3, ours)
