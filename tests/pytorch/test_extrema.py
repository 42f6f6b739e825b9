import pytest

pytest.importorskip("torch")

from spmd.torch._launch import launch
from support import extrema


@pytest.fixture(scope="module")
def outcomes():
    return launch(2, extrema.run_all)


@pytest.mark.parametrize("name", extrema.REDUCTIONS)
def test_gradients_are_pytorchs_ties_included(outcomes, name):
    assert [outcome[name] for outcome in outcomes] == [None, None]
