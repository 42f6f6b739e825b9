"""Weights that are stored cut over the axis of the batch, as in FSDP."""

import math

import numpy as np
import pytest

import spmd
from spmd import nn, ops
from support import graphs
from support.layouts import kinds, total_bytes

MESH, LINE = spmd.make_mesh(dp=16, tp=4), spmd.make_mesh(dp=16)
BATCH = {"input_ids": "[dp, _]"}
COLUMNS = ("embed_tokens", "lm_head", "q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
ROWS = ("o_proj", "down_proj")


def weight_pins(columns, rows):
    return {f"*{name}.weight": columns if name in COLUMNS else rows for name in COLUMNS + ROWS}


def llama(batch, seq):
    """Four layers of Llama-3-8B."""
    sizes = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    return spmd.models.hybrid("*-" * 4, sizes | heads | {"block": "*-"}, batch, seq)


def weight_bytes(plan):
    return sum(2 * math.prod(spec.shape) for spec in plan.parameters)


def test_fsdp_adds_to_megatrons_plan_only_the_weights_moves():
    graph, pins = spmd.models.load("llama3-8b", 64, 4096), weight_pins("[tp, dp]", "[dp, tp]")
    megatron = spmd.propagate(graph, MESH, BATCH | weight_pins("[tp, _]", "[_, tp]"), True)

    plan = spmd.propagate(graph, MESH, BATCH | pins, training=True)

    layers = [node.name for node in graph.nodes if node.name.startswith("model.layers.1")]
    assert [plan[name] for name in layers] == [megatron[name] for name in layers]
    # Two gathers and a reduce-scatter, where Megatron's plan has an all-reduce.
    assert (
        total_bytes(plan.collectives) < total_bytes(megatron.collectives) + weight_bytes(plan) / 4
    )


@pytest.mark.parametrize(("batch", "seq"), [(16, 128), (16, 1024), (64, 4096)])
@pytest.mark.parametrize(
    ("mesh", "columns", "rows", "ratio"),
    [
        (MESH, "[tp, dp]", "[dp, tp]", 1.6),
        (LINE, "[dp, _]", "[dp, _]", 1.4),
        (LINE, "[_, dp]", "[_, dp]", 1.4),
    ],
    ids=["with_tp", "dim_0", "dim_1"],
)
def test_a_step_is_near_the_planners(mesh, columns, rows, ratio, batch, seq):
    graph, pins = llama(batch, seq), BATCH | weight_pins(columns, rows)

    plan = spmd.propagate(graph, mesh, pins, training=True)

    assert plan.time < ratio * spmd.optimize(graph, mesh, memory="1 TB", pins=pins).time


@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma"])
def test_a_captured_model_sends_each_weight_three_times_at_most(kind, dim):
    torch, hf = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sizes = {"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 512}
    config = hf.AutoConfig.for_model(kind, num_hidden_layers=1, num_attention_heads=16, **sizes)
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(config).bfloat16()
        ids = torch.zeros(64, 1024, dtype=torch.long)
    graph = spmd.torch.capture(model, (ids,), {"labels": ids, "use_cache": False})
    pins = {
        name: ["dp" if d == dim % weight.ndim else None for d in range(weight.ndim)]
        for name, weight in model.named_parameters()
    }

    plan = spmd.propagate(graph, LINE, BATCH | pins, training=True)

    assert total_bytes(plan.collectives) <= 3 * weight_bytes(plan)


def test_experts_cut_over_an_axis_of_the_batch_stay_where_they_are():
    graph, mesh = spmd.models.load("mixtral-8x7b", 16, 1024), spmd.make_mesh(dp=2, ep=8)
    pins = {"input_ids": "[(dp,ep), _]", "*.experts.*_proj": "[ep, _, _]"}

    plan = spmd.propagate(graph, mesh, pins)

    assert plan["model.layers.0.mlp.experts.einsum"].dims_mapping[1] == 1
    assert not [c for c in plan.collectives if "is stored as" in c.reason]


@pytest.mark.parametrize("stored", ["[dp, _]", "[_, dp]"])
def test_a_table_larger_than_its_ids_does_not_take_the_batchs_axis(stored):
    model = nn.Sequential(nn.Embedding(32, 8), nn.Linear(8, 8, bias=False), ops.tanh)
    mesh, rng = spmd.make_mesh(dp=4), np.random.default_rng(0)
    table, weight, ids = (
        rng.normal(size=(32, 8)),
        rng.normal(size=(8, 8)),
        rng.integers(32, size=96),
    )
    arrays = {"x": ids, "layers.0.weight": table, "layers.1.weight": weight}

    plan = spmd.propagate(spmd.trace(model, ids), mesh, {"x": "[dp]", "*.weight": stored})

    assert str(plan["output"].layout) == "[dp, _]"
    assert kinds(plan.collectives) == ["all_gather", "all_gather"]
    np.testing.assert_allclose(
        graphs.run(plan, arrays)["output"], np.tanh(table[ids] @ weight.T), atol=1e-5
    )
