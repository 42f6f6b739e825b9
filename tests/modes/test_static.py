from collections import OrderedDict, namedtuple

import pytest

import spmd
from spmd import nn

MESH = spmd.make_mesh(dp=2, tp=4)
X = MESH.spec("f32[8, 8]")
Pair = namedtuple("Pair", "left right")


def test_inputs_are_named_by_path_with_keys_of_any_type():
    def function(tree, *rest, scale, **more):
        assert isinstance(tree["ordered"], OrderedDict) and isinstance(rest[1], Pair)
        return {"y": tree[1] * scale, "pair": (rest[1].left, more["extra"][0]), "note": "text"}

    tree = {1: X, "1": X, (2, "a"): X, None: [X, 3], "ordered": OrderedDict(w=X)}
    graph = spmd.trace(function, tree, X, Pair(X, None), scale=2, extra=(X,))

    assert graph.inputs == [
        "tree[1]",
        "tree['1']",
        "tree[(2, 'a')]",
        "tree[None][0]",
        "tree.ordered.w",
        "rest[0]",
        "rest[1].left",
        "extra[0]",
    ]
    assert graph.outputs == ["y", "pair[0]", "pair[1]"]


def test_layers_name_their_parameters_and_nodes():
    model = nn.Sequential(nn.Linear(8, 8), spmd.ops.relu, nn.Linear(8, 8, bias=False))
    model.layers[2].weight = model.layers[0].weight

    graph = spmd.trace(model, X)
    plan = spmd.propagate(graph, MESH, {"layers.0.weight": "[tp, _]"})

    assert graph.parameters == ["layers.0.weight", "layers.2.weight", "layers.0.bias"]
    assert [node.name for node in graph.nodes] == ["layers.0.linear", "relu", "layers.2.linear"]
    assert plan["layers.2.weight"] == MESH.spec("f32[8@tp, 8]")
    assert spmd.trace(lambda net, x: net(x), model, X).parameters[0] == "net.layers.0.weight"
    assert spmd.trace(lambda x: model(x), X).parameters[0] == "sequential.layers.0.weight"


def test_mistakes_are_caught_where_they_are_made():
    leaked, loop = [], []
    loop.append(loop)
    spmd.trace(lambda x: leaked.append(x) or x, X)

    with pytest.raises(spmd.ShardingError, match=r'node "matmul".*size 4, but must be 8'):
        spmd.trace(lambda a, b: a @ b, X, MESH.spec("f32[4, 4]"))
    with pytest.raises(spmd.ShardingError, match="another trace"):
        spmd.trace(lambda x: x + leaked[0], X)
    with pytest.raises(spmd.ShardingError, match="must return tensors"):
        spmd.trace(lambda x: None, X)
    with pytest.raises(spmd.ShardingError, match="contain itself"):
        spmd.trace(lambda x: x, loop)
    with pytest.raises(TypeError, match="no truth value"):
        spmd.trace(lambda x: x if x.sum() > 0 else -x, X)
