"""Plans for a max, min or product over a cut dim."""

import json

import pytest

import spmd
from spmd import ops
from support.layouts import kinds, total_bytes

MESH = spmd.make_mesh(tp=4)
X, PINS = MESH.spec("f32[64, 64]"), {"x": "[_, tp]"}


def traced(op):
    return spmd.trace(lambda x: ops.tanh(ops.call(op, x, [1])).sum(), X)


@pytest.mark.parametrize("op", ["max", "min", "prod"])
def test_training_moves_the_cut_to_another_dim(op):
    plan = spmd.propagate(traced(op), MESH, PINS, training=True)

    assert kinds(plan.collectives) == ["all_to_all", "all_to_all"]
    assert total_bytes(plan.collectives) == 2 * (4 * 64 * 64 * 3 // 16)
    assert f"no gradient passes through a pending {op}" in plan.collectives[0].reason


@pytest.mark.parametrize("op", ["max", "min", "prod"])
def test_inference_keeps_the_pending_reduction(op):
    [collective] = spmd.propagate(traced(op), MESH, PINS).collectives

    assert (collective.op, collective.bytes) == (op, 4 * 64 * 3 // 4)


def test_a_maximum_that_takes_no_gradient_stays_pending_in_training():
    def shifted(x):
        return ops.exp(x - ops.call("aten.detach", x).max(1, keepdims=True)).sum()

    [collective] = spmd.propagate(spmd.trace(shifted, X), MESH, PINS, training=True).collectives

    assert (collective.kind, collective.op) == ("all_reduce", "max")


def test_a_file_edited_to_train_through_a_pending_max_is_refused(tmp_path):
    path = tmp_path / "plan.json"
    spmd.propagate(traced("max"), MESH, PINS).save(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"training": True}))

    with pytest.raises(spmd.ShardingError, match="pending max"):
        spmd.load_plan(path)
