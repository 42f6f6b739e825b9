import pytest

import spmd
from spmd import nn, ops

MESH = spmd.make_mesh(dp=2, tp=4)
X, IDS = MESH.spec("f32[64, 16]"), MESH.spec("i64[64]")


def backward(plan):
    return [(c.kind, c.axes, c.bytes) for c in plan.collectives if c.phase == "backward"]


def train(function, args, pins):
    return spmd.propagate(spmd.trace(function, *args), MESH, pins, training=True)


def test_a_weight_used_on_a_cut_batch_gets_a_partial_gradient():
    plan = train(lambda x, b: (x + b).sum(), [X, MESH.spec("f32[16]")], {"x": "[dp, _]"})

    assert backward(plan) == [("all_reduce", ("dp",), 64)]
    assert "arrives as [_]{sum:dp}" in plan.collectives[-1].reason
    assert plan.gradients == plan.inputs


def test_replicated_work_needs_no_reduction():
    plan = train(lambda x, w: ops.tanh(x @ w).sum(), [X, MESH.spec("f32[16, 16]")], {})

    assert plan.collectives == []


def test_megatrons_block_all_reduces_once_each_way():
    model = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), ops.gelu, nn.Linear(32, 16))

    plan = train(model, [X], {"layers.3.weight": "[_, tp]", "output": "[_, _]"})

    assert [(c.phase, c.kind) for c in plan.collectives] == [
        ("forward", "all_reduce"),
        ("backward", "all_reduce"),
    ]


def test_a_weight_stored_cut_is_gathered_again_and_its_gradient_scattered():
    plan = train(nn.Linear(16, 16, bias=False), [X], {"x": "[dp, _]", "weight": "[dp, _]"})

    assert backward(plan) == [("all_gather", ("dp",), 512), ("reduce_scatter", ("dp",), 512)]


def test_tied_weights_have_one_gradient():
    model = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 32, bias=False))
    model.layers[1].weight = model.layers[0].weight

    assert backward(train(model, [IDS], {"x": "[dp]"})) == [("all_reduce", ("dp",), 2048)]


def test_frozen_weights_cost_nothing():
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(16, 16)
    layer.weight.requires_grad_(False)
    graph = spmd.torch.capture(layer, (torch.ones(8, 16),))

    plan = spmd.propagate(graph, MESH, {"input": "[dp, _]"}, training=True)

    assert (backward(plan), plan.gradients.keys()) == ([("all_reduce", ("dp",), 64)], ["bias"])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (x > 1, x > 2), "no output depends on anything that takes a gradient"),
        (lambda x: x > 0, "nothing that takes a gradient"),
    ],
)
def test_what_cannot_be_trained_is_refused(function, message):
    with pytest.raises(spmd.ShardingError, match=message):
        train(function, [X], {"x": "[dp, _]"})
