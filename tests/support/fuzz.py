"""Fuzz targets. Each takes a source of randomness, and says whether its input was accepted.

Any input must give a result that holds together, or one of our errors. The tests draw from a seed,
and guided_fuzz.py lets coverage guide the draws.
"""

import contextlib
import functools
import json

import spmd
from spmd._plan.plan import _parse
from spmd._report import facts, page
from spmd._rules.describe import example_arguments
from support.layouts import random_layout
from support.shared import ROOT

MESH = spmd.make_mesh(dp=2, tp=3, one=1)
OUR_ERRORS = (spmd.ShardingError, spmd.UnknownOpError)
BUILT_IN = [name for name in spmd.rule_names() if not spmd.get_spmd_rule(name)._is_custom]

INTS = [0, 1, 1, 2, -1, -2, 3, 6, 70, 2**31, 2**57, 2**63 - 1, -(2**63)]
SIZES = [0, 1, 1, 2, 3, 6, 6, 8, -1, 2**28, 2**56]
STRINGS = ["", "sum", "same", "SAME", "NHWC", "ij,jk", "...i->i...", "a,,->", "f32", "amax"]
PIECES = [*"[](){}@,:?_-*>!\"' \n\x00\u00e9\ud800", "...", "->", "9" * 30, *map(str, INTS)]
PIECES += ["dp", "tp", "one", "sum", "max", "a", "k"]
VALUES = [None, True, *INTS, 2**70, 1.5, float("nan"), 1e308, "", "dp", "\ud800"]
VALUES += [[], {}, [[]], [None], ["dp"], {"tensor": "labels"}]

SPECS = ["f32[12@(dp,tp), ?, 5]", "bf16[36@(3,tp,2,dp), 4@one]", "i64[7@tp, 0]{max:dp,one}"]
SPECS += ["bool[]"]
RULES = ["b s h, h f -> b s f", "... k, k n -> ... n", "b (g d), _ d -> b g d"]
RULES += ["a b, a b -> a b, a", "a (2 k!), ... k -> ... a"]


def mutated(rng, text):
    for _ in range(rng.randint(1, 4)):
        start = rng.randint(0, len(text))
        end = start + rng.choice([0, 0, 1, 1, 3])
        text = text[:start] + rng.choice([rng.choice(PIECES), "", text[start:end] * 2]) + text[end:]
    return text


def check_inference(result):
    assert all(MESH.spec(str(spec)) == spec for spec in result.inputs + result.outputs)
    assert all(c.bytes is None or c.bytes >= 0 for c in result.collectives)
    assert result._name in str(result)
    with contextlib.suppress(spmd.ShardingError):  # An offset needs a known size.
        result.local_attrs(5)


def check_plan(plan):
    assert _parse("plan.json", plan._text) == plan
    with contextlib.suppress(spmd.ShardingError):  # A size may be unknown.
        summary = facts.summary(plan) if plan.gap is None else {"time": plan.time}
        assert 0 <= summary["time"] < float("inf") and plan.memory >= 0


def spec_text(rng):
    try:
        spec = MESH.spec(mutated(rng, rng.choice(SPECS)))
    except spmd.ShardingError:
        return False
    assert MESH.spec(str(spec)) == spec and len(spec.local_shape(5)) == spec.ndim
    with contextlib.suppress(spmd.ShardingError):
        other = spec._placed(MESH, MESH.spec(mutated(rng, str(spec))).layout)
        assert all(c.bytes is None or c.bytes >= 0 for c in spmd.reshard_steps(spec, other))
    with contextlib.suppress(spmd.ShardingError):
        repr(spmd.draw(spec))
    assert all(
        c.bytes is None or c.bytes >= 0 for c in spmd.reshard_steps(spec, [None] * spec.ndim)
    )
    return True


def rule_text(rng):
    x = MESH.spec(
        rng.choice(["f32[6@dp, 6, 6@tp]", "f32[6@tp, 6@dp]", "f32[?@dp, 0]", "f32[1, 12]"])
    )
    try:
        spmd.register_rule("fuzzed", mutated(rng, rng.choice(RULES)))
        result = spmd.infer("fuzzed", x, MESH.spec("f32[6@tp, 6]"))
    except OUR_ERRORS:
        return False
    check_inference(result)
    return True


def _mutate_in_place(rng, data):
    holder, key = data, rng.choice([*data, *["graph"] * 30])
    while isinstance(inner := holder[key], list | dict) and inner:
        if key != "graph" and rng.random() > 0.8:
            break
        holder, key = (
            inner,
            rng.choice(list(inner) if isinstance(inner, dict) else range(len(inner))),
        )
    roll, old = rng.random(), holder[key]
    if roll < 0.2:
        del holder[key]
    elif roll < 0.6 and isinstance(old, str):
        swapped = [old.replace("dp", "tp"), old.replace("_", "dp", 1), old + "{sum:dp}"]
        holder[key] = rng.choice([mutated(rng, old), *swapped])
    elif roll < 0.7 and isinstance(holder, dict):
        holder[rng.choice(["kept", "pending", "meets", "makes", "keys", "trains"])] = rng.choice(
            [True, ["dp", "tp"], "[tp, _]", ["[dp, _, _]{sum:tp}"], ["labels"]]
        )
    else:
        holder[key] = json.loads(json.dumps(rng.choice(VALUES)))


@functools.cache
def _stored_plans():
    return [path.read_text() for path in sorted((ROOT / "tests/files").glob("plan-*.json"))]


def plan_file(rng):
    data = json.loads(rng.choice(_stored_plans()))
    for _ in range(rng.choice([1, 1, 2, 3])):
        _mutate_in_place(rng, data)
    text = json.dumps(data)
    try:
        plan = _parse("plan.json", mutated(rng, text) if rng.random() > 0.95 else text)
    except spmd.ShardingError:
        return False
    check_plan(plan)
    if rng.random() > 0.98:
        with contextlib.suppress(spmd.ShardingError):
            page.render(plan)
    return True


def _random_value(rng, kind):
    if kind in ("Tensor", "Operand"):
        shape = [rng.choice(SIZES) for _ in range(rng.choice([0, 1, 2, 2, 3, 4, 4]))]
        spec = spmd.DistTensorSpec(shape, dtype=rng.choice(["f32", "i64", "bool", "c64", None]))
        return spec._placed(MESH, random_layout(rng, MESH, shape, "sum"))
    if kind == "Tensor[]":
        return [_random_value(rng, "Tensor") for _ in range(rng.randrange(3))]
    if kind in ("int[]", "float[]"):
        return [rng.choice(INTS) for _ in range(rng.randrange(5))]
    choices = {"bool": [False, True], "str": STRINGS, "dtype": ["f32", "i8"], "int": INTS}
    return rng.choice(choices.get(kind, [*INTS, 0.5, float("inf"), float("nan")]))


@functools.cache
def _valid_arguments(name):
    return example_arguments(name, MESH) or {}


def _random_arguments(rng, name):
    """A valid call with a few arguments changed."""
    arguments = dict(_valid_arguments(name))
    for param, kind, is_required in spmd.get_spmd_rule(name)._params:
        if rng.random() > 0.6 or (is_required and param not in arguments):
            arguments[param] = _random_value(rng, kind)
    return arguments


def rule_call(rng):
    name = rng.choice(BUILT_IN)
    try:
        arguments = _random_arguments(rng, name)
        result = spmd.infer(name, mesh=MESH, **arguments)
    except (spmd.ShardingError, TypeError):
        return False
    check_inference(result)
    with contextlib.suppress(spmd.ShardingError):
        spmd.get_spmd_rule(name).infer_forward(**arguments)
    return True


def _typed(value):
    """Costs need a dtype."""
    if isinstance(value, list):
        return [_typed(item) for item in value]
    is_untyped = isinstance(value, spmd.DistTensorSpec) and value.dtype is None
    return spmd.DistTensorSpec(value, dtype="f32") if is_untyped else value


def planned_call(rng):
    """Any op, in a graph that is propagated and optimised."""
    name, training = rng.choice(BUILT_IN), rng.random() > 0.5

    def loss(**given):
        results = spmd.ops.call(name, **given)
        return (results[0] if isinstance(results, tuple) else results).sum()

    try:
        arguments = {key: _typed(value) for key, value in _random_arguments(rng, name).items()}
        graph = spmd.trace(loss, **arguments)
    except (spmd.ShardingError, TypeError):
        return False
    if len(list(spmd.propagate(graph, MESH))) > 200:  # Thousands of outputs only take time.
        return False
    pins = {
        k: v.layout for k, v in arguments.items() if hasattr(v, "layout") and rng.random() > 0.3
    }
    memory = rng.choice(["80GB", "1kB"])
    try:
        plans = [spmd.propagate(graph, MESH, pins, training)]
    except spmd.ShardingError:
        return False
    with contextlib.suppress(spmd.ShardingError):
        plans.append(spmd.optimize(graph, MESH, "cpu", memory, training, pins))
    for plan in plans:
        check_plan(plan)
    return True


TARGETS = {f.__name__: f for f in (spec_text, rule_text, plan_file, rule_call, planned_call)}
