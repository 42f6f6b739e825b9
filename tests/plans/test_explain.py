import re

import pytest

import spmd

MESH = spmd.make_mesh(dp=2, tp=4)


def mlp(x, w0, w1):
    return spmd.ops.relu(x @ w0) @ w1


def test_a_propagated_layout_is_traced_to_its_pin_and_a_collective_to_its_line():
    graph = spmd.trace(mlp, *[MESH.spec("f32[64, 64]")] * 3)
    plan = spmd.propagate(graph, MESH, {"w1": "[tp, _]", "output": "[_, _]"})

    assert 'tp comes from the pin "w1" = [tp, _], by way of w1 -> relu -> matmul' in plan.explain(
        "w0"
    )
    text = plan.explain("w1")
    assert 'pinned by "w1"' in text and f"test_explain.py:{mlp.__code__.co_firstlineno + 1}" in text
    assert re.search(r"forward all_reduce over tp, 24.6 kB, [\d.]+ us: matmul_1 is made as", text)


def test_the_next_best_layout_costs_what_pinning_it_does():
    graph = spmd.models.load("gpt2", batch=64)
    plan = spmd.optimize(graph, MESH)

    text = plan.explain("*.c_fc.weight")

    assert "So are transformer.h.1-11.mlp.c_fc.weight" in text and "least step time" in text
    layout, percent = re.search(r"Next best: (\[.*\]), with .*\(([-+.\d]+)%\)", text).groups()
    pinned = spmd.optimize(graph, MESH, pins={"transformer.h.0.mlp.c_fc.weight": layout})
    assert layout != str(plan["transformer.h.0.mlp.c_fc.weight"].layout)
    assert 100 * (pinned.time / plan.time - 1) == pytest.approx(float(percent), abs=0.01)


def test_unknown_sizes_are_explained_without_costs_and_unknown_names_refused():
    plan = spmd.propagate(
        spmd.trace(spmd.ops.softmax, MESH.spec("f32[?, 8]")), MESH, {"x": "[_, tp]"}
    )

    assert "size unknown" in plan.explain("output")
    with pytest.raises(spmd.ShardingError, match='Did you mean "output"'):
        plan.explain("outptu")
