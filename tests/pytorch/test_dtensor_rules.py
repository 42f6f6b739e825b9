"""A slice of the run in support/dtensor_ops.py."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")

import spmd  # noqa: E402
from support import dtensor_ops  # noqa: E402

aten = torch.ops.aten
ENTRIES = ("addmv", "index_add", "nn.functional.mse_loss", "nn.functional.glu", "std_mean")


def test_only_ops_that_dtensor_lacks_are_added_and_only_once():
    added = spmd.torch.register_with_dtensor()

    assert aten.index_copy.default in added and aten.mm.default not in added
    assert spmd.torch.register_with_dtensor() == added


def test_dtensor_runs_them_on_shards_and_gets_the_unsharded_result():
    infos = [info for info in dtensor_ops.op_db if info.name in ENTRIES]

    ran, wrong, cut = dtensor_ops.check(spmd.torch.register_with_dtensor(), infos, 3)

    assert wrong == [] and len(ran) > 20
    assert {"aten.addmv.default", "aten.glu.default", "aten.mse_loss.default"} <= cut
