"""Seeded mutations of valid input. Each must give a result or one of our errors.

SPMD_FUZZ multiplies the number of tries.
"""

import contextlib
import json
import os
import random

import spmd
from spmd._plan.plan import _parse
from spmd._report import facts, page
from support.shared import ROOT

SCALE = int(os.environ.get("SPMD_FUZZ", "1"))
MESH = spmd.make_mesh(dp=2, tp=3, one=1)
PIECES = [
    *"[](){}@,:?_-*>\"' \n\x00\u00e9\ud800",
    "dp",
    "tp",
    "one",
    "sum",
    "...",
    "->",
    "0",
    "1",
    "6",
    "-1",
]
PIECES += [str(2**31), str(2**57), str(2**63 - 1), "9" * 30]
VALUES = [
    None,
    True,
    0,
    -1,
    1,
    2**31,
    2**70,
    1.5,
    float("nan"),
    "",
    "dp",
    "\ud800",
    [],
    {},
    [[]],
    [None],
    {"tensor": "labels"},
]
OUR_ERRORS = (spmd.ShardingError, spmd.UnknownOpError)


def mutated(rng, text):
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(text))
        end = start + rng.choice([0, 0, 1, 1, 3])
        text = text[:start] + rng.choice([rng.choice(PIECES), "", text[start:end] * 2]) + text[end:]
    return text


def test_spec_text():
    rng, accepted = random.Random(0), 0
    seeds = [
        "f32[12@(dp,tp), ?, 5]",
        "bf16[36@(3,tp,2,dp), 4@one]",
        "i64[7@tp, 0]{max:dp,one}",
        "bool[]",
    ]
    for _ in range(4000 * SCALE):
        try:
            spec = MESH.spec(mutated(rng, rng.choice(seeds)))
        except spmd.ShardingError:
            continue
        accepted += 1
        assert MESH.spec(str(spec)) == spec and len(spec.local_shape(5)) == spec.ndim
        assert all(
            c.bytes is None or c.bytes >= 0 for c in spmd.reshard_steps(spec, [None] * spec.ndim)
        )
    assert accepted > 100


def test_rule_text():
    rng, accepted = random.Random(0), 0
    seeds = [
        "b s h, h f -> b s f",
        "... k, k n -> ... n",
        "b (g d), _ d -> b g d",
        "a b, a b -> a b, a",
    ]
    for _ in range(1500 * SCALE):
        with contextlib.suppress(*OUR_ERRORS):
            spmd.register_rule("fuzzed", mutated(rng, rng.choice(seeds)))
            x = MESH.spec(rng.choice(["f32[6@dp, 6, 6@tp]", "f32[6@tp, 6@dp]"]))
            accepted += len(spmd.infer("fuzzed", x, MESH.spec("f32[6@tp, 6]")).outputs)
    assert accepted > 10


def mutate_in_place(rng, data):
    holder, key = data, rng.choice([*data, *["graph"] * 30])
    while (
        isinstance(holder[key], list | dict)
        and holder[key]
        and (key == "graph" or rng.random() < 0.8)
    ):
        holder = holder[key]
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
    roll = rng.random()
    if roll < 0.2:
        del holder[key]
    elif roll < 0.6 and isinstance(holder[key], str):
        holder[key] = rng.choice(
            [
                mutated(rng, holder[key]),
                holder[key].replace("dp", "tp"),
                holder[key].replace("_", "dp", 1),
            ]
        )
    else:
        holder[key] = rng.choice(VALUES)


def test_plan_files():
    rng, accepted, text = random.Random(0), 0, (ROOT / "tests/files/plan-v1.json").read_text()
    for _ in range(300 * SCALE):
        data = json.loads(text)
        mutate_in_place(rng, data)
        with contextlib.suppress(spmd.ShardingError):
            plan = _parse("plan.json", json.dumps(data))
            accepted += 1
            assert _parse("plan.json", plan._text) == plan
            assert facts.summary(plan, with_recipes=False)["memory"] > 0
    assert accepted > 10 and page.render(plan)
