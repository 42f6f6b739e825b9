import copy
import json
import os
import pickle
import re

import pytest

import spmd
from spmd._plan.writer import VERSION
from support.shared import ROOT

MESH = spmd.make_mesh(dp=2, tp=2)
GRAPH = spmd.models.hybrid("M*-E", {"tie_word_embeddings": True})
PLAN = spmd.optimize(GRAPH, MESH, memory="1.8GB", pins={"input_ids": "[dp, _]"})


@pytest.fixture
def path(tmp_path):
    PLAN.save(tmp_path / "plan.json")
    return tmp_path / "plan.json"


def test_a_plan_loads_back_equal(path):
    loaded = spmd.load_plan(path)

    assert loaded == PLAN != spmd.propagate(GRAPH, MESH, training=True)
    for name in (
        "collectives",
        "time",
        "memory",
        "gap",
        "recomputed",
        "pins",
        "parameters",
        "gradients",
        "cluster",
    ):
        assert getattr(loaded, name) == getattr(PLAN, name)
    assert loaded.graph.nodes == GRAPH.nodes


def test_plans_pickle_and_copy():
    for other in (pickle.loads(pickle.dumps(PLAN)), copy.copy(PLAN), copy.deepcopy(PLAN)):
        assert other == PLAN and hash(other) == hash(PLAN) and other is not PLAN
    assert pickle.loads(pickle.dumps(PLAN.collectives)) == PLAN.collectives


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_file_of_each_format_version_opens_whole(version):
    stored = ROOT / f"tests/files/plan-v{version}.json"

    plan = spmd.load_plan(stored)

    assert json.loads(stored.read_text())["version"] == version
    assert str(plan["model.layers.0.mlp.down_proj.weight"]) == "f32[16@dp, 32@tp]"
    assert plan.recomputed == ["model.layers.0"] and plan.training
    assert plan._text == (ROOT / f"tests/files/plan-v{VERSION}.json").read_text()


def test_the_order_of_a_files_keys_means_nothing(path):
    graph = spmd.trace(lambda x: {"z": x @ x, "a": -x}, MESH.spec("f32[8, 8]"))
    plan = spmd.propagate(graph, spmd.make_mesh(tp=4, dp=2), {"x": "[tp, dp]", "a": "[_, _]"})

    path.write_text(json.dumps(json.loads(plan._text), sort_keys=True))

    loaded = spmd.load_plan(path)
    assert loaded == plan and loaded.mesh.dim_names == ["tp", "dp"]
    assert loaded.outputs.keys() == ["z", "a"]


def test_one_more_pin_changes_few_lines():
    pins = {"model.layers.2.mixer.up_proj.weight": "[tp, _]"}

    first, second = (spmd.propagate(GRAPH, MESH, given)._text.splitlines() for given in ({}, pins))

    changed = [b for a, b in zip(first, second, strict=True) if a != b]
    assert 0 < len(changed) < 15 and all("model.layers.2." in line for line in changed)


def test_a_byte_order_mark_and_crlf_change_nothing(path):
    path.write_bytes(b"\xef\xbb\xbf\r\n" + path.read_bytes().replace(b"\n", b" \r\n"))

    assert spmd.load_plan(path) == PLAN


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "cut off"),
        (lambda text: text[:-3], "cut off"),
        (lambda text: "", "empty"),
        (lambda text: '{"model_type": "llama"}', "not a plan file"),
        (lambda text: "devices_per_node = 8\n", "not JSON"),
        (lambda text: "[" * 100_000, "nested too deeply"),
        (lambda text: re.sub(r'"version": \d+', '"version": 99', text), "newer format version 99"),
        (lambda text: text.replace('["tp", 2]', '["dp", 2]'), "each name once"),
        (lambda text: text.replace('"trains"', '"trians"'), 'Did you mean "trains"'),
        (lambda text: text.replace('"op": "silu"', '"op": "os.system"'), "register its rule first"),
        (
            lambda text: re.sub(r'"takes": \["[^"]*"\]', '"takes": ["[_,_,_]{max:dp}"]', text),
            "cannot run with these layouts|has rank",
        ),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(path, damage, message):
    path.write_text(damage(path.read_text()))

    with pytest.raises(spmd.ShardingError, match=f"plan.json.*{message}"):
        spmd.load_plan(path)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(spmd.ShardingError, match=r"cannot write .*No space left"):
        spmd.propagate(GRAPH, MESH).save(path)

    assert spmd.load_plan(path) == PLAN and list(path.parent.iterdir()) == [path]
