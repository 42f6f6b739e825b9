import contextlib
import random

import spmd
from spmd._rules.describe import example_arguments
from support.layouts import random_layout

MESH = spmd.make_mesh(a=2, b=3)
SIZES = [0, 1, 1, 2, 3, 6, 6, 8, -1, 2**28]
INTS = [0, 1, 1, 2, -1, -2, 3, 6, 70, 2**31, 2**57, 2**63 - 1, -(2**63)]
STRINGS = ["", "sum", "same", "NHWC", "ij,jk", "...i->i...", "a,,->", "f32"]


def random_value(rng, kind):
    if kind in ("Tensor", "Operand"):
        shape = [rng.choice(SIZES) for _ in range(rng.choice([0, 1, 2, 2, 3, 4, 4]))]
        shape = shape if shape.count(2**28) < 2 else shape[:1]
        spec = spmd.DistTensorSpec(shape, dtype=rng.choice(["f32", "i64", "bool", None]))
        return spec._placed(MESH, random_layout(rng, MESH, shape, "sum"))
    if kind == "Tensor[]":
        return [random_value(rng, "Tensor") for _ in range(rng.randrange(3))]
    if kind in ("int[]", "float[]"):
        return [rng.choice(INTS) for _ in range(rng.randrange(5))]
    choices = {"bool": [False, True], "str": STRINGS, "dtype": ["f32", "i8"], "int": INTS}
    return rng.choice(choices.get(kind, [*INTS, 0.5, float("inf"), float("nan")]))


def exercise(name, rng, tries):
    """Changes one or two arguments of a valid call at a time. Returns how many calls were valid."""
    rule = spmd.get_spmd_rule(name)
    valid, accepted = example_arguments(name, MESH) or {}, 0
    for _ in range(tries):
        arguments = dict(valid)
        for param, kind, is_required in rule._params:
            if rng.random() < 0.4 or (is_required and param not in arguments):
                arguments[param] = random_value(rng, kind)
        with contextlib.suppress(spmd.ShardingError, TypeError):
            result = spmd.infer(name, mesh=MESH, **arguments)
            accepted += 1
            assert all(MESH.spec(str(spec)) == spec for spec in result.inputs + result.outputs)
            assert name in str(result)
            result.local_attrs(5)
            rule.infer_forward(**arguments)
    return accepted


def test_no_arguments_crash_a_rule():
    rng = random.Random(0)
    names = [name for name in spmd.rule_names() if not spmd.get_spmd_rule(name)._is_custom]

    assert sum(exercise(name, rng, 40) for name in names) > 10 * len(names)
