"""A model's own checkpointing becomes the plan's recomputation."""

import functools

import pytest

import spmd
from spmd._graph import core_of

torch = pytest.importorskip("torch")

from torch.distributed._composable import checkpoint as checkpoint_module  # noqa: E402
from torch.utils import checkpoint as checkpoints  # noqa: E402

MESH = spmd.make_mesh(dp=2)
checkpoint = functools.partial(checkpoints.checkpoint, use_reentrant=False)
reentrant = functools.partial(checkpoints.checkpoint, use_reentrant=True)


class Calls(torch.nn.Sequential):
    def __init__(self, call):
        super().__init__(*(torch.nn.Linear(8, 8) for _ in range(3)))
        self.call = call

    def forward(self, x):
        return self.call(*self, x).sum()


def without_gradients(a, b, c, x):
    with torch.no_grad():
        y = checkpoint(a, x)
    return c(y)


def under_autocast(a, b, c, x):
    with torch.autocast("cpu"):
        return c(checkpoint(lambda y: b(y).sin(), a(x)))


def of_a_module(a, b, c, x):
    return c(b(a(x)))


def selective(a, b, c, x):
    keep = functools.partial(
        checkpoints.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
    )
    return c(checkpoint(lambda y: b(y).sin(), a(x), context_fn=keep))


# With the nodes of each region, less any casts.
CASES = {
    "two_in_a_row": (
        lambda a, b, c, x: c(checkpoint(b, checkpoint(a, x))),
        [["0.linear"], ["1.linear"]],
    ),
    "reentrant": (
        lambda a, b, c, x: c(reentrant(lambda y: b(y).sin(), a(x))),
        [["1.linear", "sin"]],
    ),
    "nested": (
        lambda a, b, c, x: c(checkpoint(lambda y: reentrant(b, a(y)).sin(), x)),
        [["0.linear", "1.linear", "sin"]],
    ),
    "sequential": (
        lambda a, b, c, x: checkpoints.checkpoint_sequential([a, b, c], 3, x, use_reentrant=False),
        [["0.linear"], ["1.linear"]],
    ),
    "in_place": (
        lambda a, b, c, x: checkpoint(lambda y: b(y).relu_(), a(x)),
        [["1.linear", "relu"]],
    ),
    "autocast": (under_autocast, [["linear_1", "sin"]]),
    "module": (of_a_module, [["1.linear"]]),
    "selective": (selective, [["1.linear", "sin"]]),
    "no_grad": (without_gradients, []),
    "reentrant_on_data": (lambda a, b, c, x: c(reentrant(a, x)), []),
}


@pytest.mark.parametrize("name", CASES)
def test_every_training_plan_recomputes_what_the_model_checkpoints(name, tmp_path):
    call, expected = CASES[name]
    model = Calls(call)
    if call is of_a_module:
        checkpoint_module(model[1])

    graph = spmd.torch.capture(model, (torch.randn(4, 8),))

    regions = core_of(graph).recomputed()
    nodes = [graph.nodes[first:end] for first, end in regions.values()]
    assert [[n.name for n in part if n.op != "aten._to_copy"] for part in nodes] == expected
    plan = spmd.propagate(graph, MESH, training=True)
    plan.save(tmp_path / "plan.json")
    for each in (plan, spmd.load_plan(tmp_path / "plan.json"), spmd.optimize(graph, MESH, "cpu")):
        assert each.recomputed == list(regions)
    assert spmd.propagate(graph, MESH).recomputed == []
