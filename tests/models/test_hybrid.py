import math

import numpy as np
import pytest

import spmd
from support import graphs

MESH = spmd.make_mesh(dp=2, tp=2)
SMALL = {
    "vocab_size": 20,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 2}


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("llama3-8b", 8_030_261_248),
        ("llama3-70b", 70_553_706_496),
        ("llama3-405b", 405_853_388_800),
        ("mixtral-8x7b", 46_702_792_704),
        ("nemotron-h-8b", 8_100_852_736),
    ],
)
def test_parameter_counts_are_the_published_ones(name, count):
    plan = spmd.propagate(spmd.models.load(name), spmd.make_mesh(dp=2, tp=8), training=True)

    assert sum(math.prod(spec.shape) for spec in plan.parameters) == count
    assert plan.fallbacks == [] and plan.outputs.keys() == ["loss", "logits"]


@pytest.mark.parametrize(
    ("kind", "theirs", "pattern", "ours"),
    [
        (
            "llama",
            {"num_hidden_layers": 2},
            "*-*-",
            {"block": "*-", "rope_theta": 1e4, "rms_norm_eps": 1e-6},
        ),
        (
            "mixtral",
            {"num_hidden_layers": 1},
            "*E",
            {"block": "*E", "rope_theta": 1e6, "capacity_factor": 8},
        ),
        (
            "nemotron_h",
            {"hybrid_override_pattern": "M*-", "head_dim": 4, "chunk_size": 4, **MAMBA},
            "M*-",
            {"hidden_act": "relu2", "rope_theta": None, **MAMBA},
        ),
    ],
)
def test_with_hugging_faces_weights_a_sharded_run_gives_its_loss(kind, theirs, pattern, ours):
    hf, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    torch.manual_seed(0)
    model, ids = (
        hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **SMALL, **theirs)),
        torch.randint(20, (2, 6)),
    )
    for parameter in model.requires_grad_(False).eval().parameters():
        parameter.add_(0.3 * torch.randn_like(parameter))
    arrays = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    graph = spmd.models.hybrid(pattern, {**SMALL, **ours, "dtype": "f32"}, batch=2, seq=6)

    result = graphs.run(
        spmd.propagate(graph, MESH), arrays | dict.fromkeys(graph.inputs, ids.numpy())
    )

    expected = model(ids, labels=ids, use_cache=False)
    assert set(graph.parameters) == arrays.keys()
    np.testing.assert_allclose(result["logits"], expected.logits, atol=2e-4)
    np.testing.assert_allclose(result["loss"], expected.loss, rtol=1e-4)


def test_one_layer_can_have_its_own_width_and_pins():
    config = spmd.models.Config(**SMALL)
    layers = config.layers("M-*-")
    layers[1].intermediate_size, layers[1].pins["up_proj.*t"] = 40, "[_, dp]"

    graph = spmd.models.hybrid(layers, config)

    for plan in (spmd.propagate(graph, MESH), spmd.optimize(graph, MESH)):
        assert str(plan["model.layers.1.mixer.up_proj.weight"]) == "bf16[40, 16@dp]"
        assert plan["model.layers.3.mixer.up_proj.weight"].shape == [24, 16]
    assert [type(layer).__name__ for layer in layers[:3]] == [
        "MambaConfig",
        "MLPConfig",
        "AttentionConfig",
    ]
    assert config.intermediate_size == 24 and layers[3].pins == {}


@pytest.mark.parametrize(
    ("pattern", "config", "message"),
    [
        ("M*X", {}, '"X" at position 2'),
        ("", {}, "number of layers"),
        ("*-*", {"block": "*-"}, "not a repeat of the block"),
        ("*", {"hiden_size": 8}, 'Did you mean "hidden_size"'),
        ("*", {"num_key_value_heads": 3}, "must be a multiple"),
        ("E", {"num_experts_per_tok": 9}, "must not exceed"),
        ("-", {"intermediate_size": 0}, "between 1 and"),
    ],
)
def test_bad_patterns_and_configs_are_refused(pattern, config, message):
    with pytest.raises(spmd.ShardingError, match=message):
        spmd.models.hybrid(pattern, config)
