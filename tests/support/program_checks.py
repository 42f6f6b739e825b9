"""What each of two gloo processes does with the modules of `programs`.

python tests/support/program_checks.py [NAME ...] runs some, with PYTHONPATH=tests.
"""

import functools
import random
import re
import sys
import warnings

import pytest
import torch

import spmd
from spmd.torch._launch import launch
from spmd.torch._module import named_leaves
from support.distributed import assert_same, assert_same_step, descend, meshes, run_each
from support.programs import HONOURED, REFUSED, marked_line

PINS = [{"a.weight": "[d, _]", "b.weight": "[_, d]"}, {"a.weight": "[_, d]"}]
PINS += [{"x*": "[d, _]", "a.weight": "[d, _]"}]


def simulates_as_pytorch_does(program, plan):
    module, plain, (ours, theirs) = program.build(), program.build(), program.batches()
    before = [leaf.clone() for _, leaf in named_leaves(ours, "") if torch.is_tensor(leaf)]

    assert_same("the loss", spmd.torch.simulate(module, plan, **ours), plain(**theirs), program.tolerance)

    for name, tensor in plain.state_dict().items():
        assert_same(name, module.state_dict()[name], tensor, program.tolerance)
    after = [leaf for _, leaf in named_leaves(ours, "") if torch.is_tensor(leaf)]
    assert all(map(torch.equal, before, after))


def is_honoured(program):
    (mesh, devices), module = meshes(d=2), program.build()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "this module can be planned")
        graph = spmd.torch.capture(module, (), program.example())
    for pins in PINS:
        plan = spmd.propagate(graph, mesh, pins, training=True)
        model, plain = spmd.torch.parallelize(module, plan, devices), program.build()
        for _ in range(3):
            assert_same_step(model, plain, program.batches(), program.tolerance)
            descend(model, plain)
    simulates_as_pytorch_does(program, plan)


def is_refused(name, program):
    (mesh, devices), module, batch = meshes(d=2), program.build(), program.example()
    message = rf"{re.escape(marked_line(name))}: [^\n]*{program.cause}[^\n]*\.$"
    draws = random.getstate()

    with pytest.warns(UserWarning, match=message):
        graph = spmd.torch.capture(module, (), batch)
    plan = spmd.propagate(graph, mesh, PINS[0], training=True)

    assert random.getstate() == draws
    with pytest.raises(spmd.ShardingError, match=f"(?m){message}"):
        spmd.torch.parallelize(module, plan, devices)
    if program.is_in_backward:
        assert_same("the loss", spmd.torch.simulate(module, plan, **batch), program.build()(**batch))
    else:
        with pytest.raises(spmd.ShardingError, match=f"(?m){message}"):
            spmd.torch.simulate(module, plan, **batch)


def run_all(names=()):
    checks = {name: functools.partial(is_honoured, p) for name, p in HONOURED.items()}
    checks |= {name: functools.partial(is_refused, name, p) for name, p in REFUSED.items()}
    return run_each({name: checks[name] for name in names or checks})


if __name__ == "__main__":
    for name, outcome in launch(2, run_all, sys.argv[1:])[0].items():
        print(name, outcome or "passed")
