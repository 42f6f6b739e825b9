"""A captured module does what PyTorch does, or is refused with a line and a way out."""

import re
import warnings

import pytest

pytest.importorskip("torch")

import spmd
from spmd.torch._launch import launch
from support import program_checks
from support.distributed import assert_same
from support.programs import HONOURED, REFUSED, marked_line


@pytest.fixture(scope="module")
def outcomes():
    return launch(2, program_checks.run_all)


@pytest.mark.parametrize("name", HONOURED)
def test_trains_and_simulates_as_pytorch_does(outcomes, name):
    assert [outcome[name] for outcome in outcomes] == [None] * 2


@pytest.mark.parametrize("name", REFUSED)
def test_is_planned_with_a_warning_and_then_refused(outcomes, name):
    assert [outcome[name] for outcome in outcomes] == [None] * 2
