"""Runs traced graphs on NumPy shards, and makes random ones."""

import numpy as np

import spmd
from spmd import ops
from spmd._graph import core_of, front_end_of
from spmd._plan.plan import contents_of
from spmd._runtime import shards
from spmd._runtime.arrays import NUMPY
from spmd._runtime.execute import run_program


def run(plan, arrays, graph=None):
    """The outputs by name. `graph` supplies the kernels for a plan that was read from a file."""
    graph, rng = graph or plan.graph, np.random.default_rng(0)
    bound, front_end = contents_of(plan).rebound(graph, []), front_end_of(graph)
    named = core_of(graph).inputs() | core_of(graph).parameters()
    whole = {value.id: arrays[name] for name, value in named.items()} | front_end.constants
    local = {
        i: shards.split_randomly(NUMPY, array, bound.core.spec(i), rng)
        for i, array in whole.items()
    }
    results = run_program(NUMPY, bound.program, front_end.calls, local)
    return {
        name: shards.join(NUMPY, *result)
        for name, result in zip(graph.outputs, results, strict=False)
    }


def _step(rng, x, other, weight):
    """One random op on a tensor of rank 3, which gives another."""
    axis, (a, b, c) = rng.randrange(3), x.shape
    same = other if other.shape == x.shape else x
    choices = [
        lambda: x + same,
        lambda: x * same,
        lambda: ops.tanh(x),
        lambda: ops.relu(x) - 1.5,
        lambda: x.transpose(rng.sample(range(3), 3)),
        lambda: x.reshape(a * b, 1, c),
        lambda: x.reshape(c, a, b),
        lambda: ops.linear(x, weight(rng.choice([3, 4, 6]), c)),
        lambda: ops.linear(x, weight(4, c), weight(4)),
        lambda: ops.einsum("abc,adc->abd", x, same),
        lambda: ops.softmax(x, axis),
        lambda: ops.layer_norm(x, weight(c), weight(c)),
        lambda: x - x.mean(axis, keepdims=True),
        lambda: x.sum(axis, keepdims=True) * 0.5,
        lambda: ops.concat([x, same], axis),
        lambda: x[:, : max(1, b // 2)],
        lambda: ops.attention(x, same, x, is_causal=True),
    ]
    return rng.choice(choices if a * b * c < 600 else choices[-4:-3])()


def random_graph(rng):
    """A graph, its inputs by name, and its unsharded output."""
    seed, numbers, arrays = rng.random(), np.random.default_rng(rng.randrange(1000)), {}
    shape, length = [rng.choice([2, 3, 4, 6]) for _ in range(3)], rng.randint(3, 10)

    def function(x, weights):
        own, tensors, used = type(rng)(seed), [x], iter(range(100))

        def weight(*sizes):
            index = next(used)
            if index == len(weights):
                weights.append(numbers.normal(size=sizes))
            return weights[index]

        for _ in range(length):
            tensors.append(_step(own, own.choice(tensors[-2:]), own.choice(tensors), weight))
        return ops.tanh(tensors[-1]) + ops.tanh(tensors[-2]).sum()

    x, weights = numbers.normal(size=shape), []
    expected = function(x, weights)
    arrays = {"x": x} | {f"weights[{i}]": w for i, w in enumerate(weights)}
    return spmd.trace(function, x, weights), arrays, expected
