"""Reductions whose sharded kernels all-reduce along a cut axis."""

import pytest

import spmd

torch = pytest.importorskip("torch")


def test_logsumexp_all_reduces_two_numbers_for_each_row():
    mesh = spmd.make_mesh(tp=4)
    x = torch.linspace(-50, 50, 3 * 7, dtype=torch.float64).reshape(3, 7)

    result = spmd.infer("aten.logsumexp", mesh.spec("f32[3, 7000@tp]"), [1])
    report = spmd.check_rule("aten.logsumexp", torch.logsumexp, x, [1])

    assert result.outputs == [mesh.spec("f32[3]")]
    assert [(c.kind, c.op) for c in result.collectives] == [
        ("all_reduce", "max"),
        ("all_reduce", "sum"),
    ]
    assert report.gradients > 0 and report.missed == []
