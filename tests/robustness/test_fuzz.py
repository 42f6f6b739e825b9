"""The fuzz targets on seeded draws. SPMD_FUZZ multiplies the number of tries."""

import os
import random

import pytest

from support.fuzz import TARGETS

SCALE = int(os.environ.get("SPMD_FUZZ", "1"))
TRIES = {
    "spec_text": 4000,
    "rule_text": 2000,
    "plan_file": 300,
    "rule_call": 25000,
    "planned_call": 1500,
}


@pytest.mark.parametrize("name", TARGETS)
def test_any_input_gives_a_sound_result_or_one_of_our_errors(name):
    rng, tries = random.Random(0), TRIES[name] * SCALE

    accepted = sum(TARGETS[name](rng) for _ in range(tries))

    assert accepted > tries / 100
