"""Compares plans with the programs that XLA compiles from them, for 8 host devices.

    python benchmarks/jax_collectives.py

The model is the tests' Flax transformer, with scanned layers. Nothing is run, so no array is made.
Bytes are what one device sends in a step, by the formulas of docs/layouts.md. A collective in a
loop counts once for each iteration.
"""

from __future__ import annotations

import math
import re
import sys
from collections import Counter
from pathlib import Path

import jax

import spmd

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.flax_models import language_model
from support.jax_devices import compiled, host_mesh

MESH = spmd.make_mesh(dp=2, tp=4)
SIZES = {
    "batch": 16,
    "sequence": 1024,
    "width": 2048,
    "heads": 16,
    "layers": 16,
    "vocabulary": 32000,
}
KINDS = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "permute")
_COLLECTIVE = re.compile(
    r"= (.*) (all-reduce|reduce-scatter|all-gather|all-to-all|collective-permute)\("
)


def group_size(line: str) -> int:
    if listed := re.search(r"replica_groups=\{\{([\d,]*)\}", line):
        return listed[1].count(",") + 1
    if tiled := re.search(r"replica_groups=\[\d+,(\d+)\]", line):
        return int(tiled[1])
    axes, used = re.search(r"replica_groups=mesh\[(.*?)\].*? \{(.*?)\}", line).groups()
    return math.prod(int(size) for name, size in re.findall(r"('\w+')=(\d+)", axes) if name in used)


def bytes_sent(line: str) -> Counter[str]:
    found = _COLLECTIVE.search(line)
    if not found:
        return Counter()
    size = sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, dims.split(","))))
        for bits, dims in re.findall(r"[a-z](\d*)\[([\d,]*)\]", found[1])
    )
    kind = found[2].replace("collective-", "").replace("-", "_")
    if kind == "permute":
        return Counter({kind: size})
    n = group_size(line)
    return Counter(
        {kind: size * (n - 1) * {"all_reduce": 2, "reduce_scatter": n}.get(kind, 1) // n}
    )


def traffic(hlo: str) -> Counter[str]:
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) .*?\{\n(.*?)^\}", hlo, re.MULTILINE | re.DOTALL))

    def of(name: str) -> Counter[str]:
        total: Counter[str] = Counter()
        for line in bodies[name].splitlines():
            total += bytes_sent(line)
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            for called in re.findall(r"(?:body|calls|to_apply)=(%[\w.-]+)", line):
                total += {kind: n * int(trips[1] if trips else 1) for kind, n in of(called).items()}
        return total

    return of(re.search(r"^ENTRY (%\S+)", hlo, re.MULTILINE)[1])


def row(name: str, sent: Counter[str], memory: float) -> None:
    cells = [f"{sent[kind] / 1e9:.2f}" for kind in KINDS]
    print("|", " | ".join([name, *cells, f"{memory / 1e9:.1f}"]), "|", flush=True)


def main() -> None:
    jax_mesh = host_mesh(MESH)
    print("| GB |", " | ".join(KINDS), "| memory |\n" + "|---" * 7 + "|")
    for name, remat, share in (("Fastest", True, 1), ("Lean", True, 0.7), ("No `remat`", False, 1)):
        loss, params, batch = language_model(remat=remat, **SIZES)
        graph = spmd.jax.capture(loss, params, batch)
        plan = spmd.optimize(graph, MESH, stack="jax")
        if share < 1:
            plan = spmd.optimize(graph, MESH, memory=share * plan.memory, stack="jax")
        planned: Counter[str] = Counter()
        for collective in plan.collectives:
            planned[collective.kind] += collective.bytes
        row(f"{name}: plan", planned, plan.memory - plan.memory_parts["optimizer"])

        program = compiled(jax.grad(spmd.jax.parallelize(loss, plan, jax_mesh)), params, batch)
        held = program.memory_analysis()
        memory = held.argument_size_in_bytes + held.output_size_in_bytes + held.temp_size_in_bytes
        row(f"{name}: XLA", traffic(program.as_text()), memory)


if __name__ == "__main__":
    main()
