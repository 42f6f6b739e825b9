"""Hugging Face models on two gloo processes. One launch serves all the tests."""

import pytest

pytest.importorskip("transformers")

from spmd.torch._launch import launch
from support import attention
from support.distributed import run_each

CHECKS = attention.CHECKS


@pytest.fixture(scope="module")
def outcomes():
    return launch(2, run_each, CHECKS)


@pytest.mark.parametrize("name", CHECKS)
def test_on_two_processes(outcomes, name):
    assert [outcome[name] for outcome in outcomes] == [None] * 2
