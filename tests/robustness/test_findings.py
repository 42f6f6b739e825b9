"""Faults that fuzzing and misuse have found."""

import copy
import gc
import pickle
import sys

import pytest

import spmd

MESH = spmd.make_mesh(a=2, b=2)
X = MESH.spec("f32[4@a, 4]")
RESULT = spmd.infer("matmul", X, MESH.spec("f32[4, 8@a]"))
GRAPH = spmd.trace(lambda x: (x @ x).sum(), X)
PROTOCOLS = range(pickle.HIGHEST_PROTOCOL + 1)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_values_survive_every_pickle_protocol(protocol):
    plan = spmd.propagate(GRAPH, MESH, {"x": "[a, b]"}, training=True)
    values = [MESH, X, X.layout, X.dist_attr, spmd.TensorDistAttr(), plan, plan.collectives]

    assert pickle.loads(pickle.dumps(values, protocol)) == values
    rule = pickle.loads(pickle.dumps(spmd.get_spmd_rule("relu"), protocol))
    assert rule.infer_forward(X)[1] == [X.dist_attr]


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("value", [RESULT, GRAPH], ids=["inference", "graph"])
def test_what_cannot_be_pickled_says_so(value, protocol):
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(value, protocol)


def test_a_copied_graph_plans_alike():
    assert spmd.propagate(copy.deepcopy(GRAPH), MESH) == spmd.propagate(GRAPH, MESH)


@pytest.mark.parametrize(
    "name", ["ProcessMesh", "DistTensorSpec", "TensorDistAttr", "Collective", "SpmdRule"]
)
def test_an_object_whose_init_has_not_run_is_refused(name):
    kind = getattr(spmd, name)

    with pytest.raises(TypeError, match="__init__"):
        repr(kind.__new__(kind))


def register_with_side_effect(effect):
    @spmd.register_rule("meddles", inputs=("xs[]",))
    def meddles(op):
        sig = spmd.SignatureBuilder(op)
        dim = sig.map("d")
        for x in op.inputs("xs"):
            sig.input(x, [dim])
        sig.output("out", [dim])
        effect()
        return sig.build()


def test_a_rule_may_empty_the_list_that_its_inputs_came_in():
    specs = [MESH.spec("f32[4@a]") for _ in range(50)]
    register_with_side_effect(lambda: (specs.clear(), gc.collect()))

    assert spmd.infer("meddles", specs).outputs == [MESH.spec("f32[4@a]")]
    specs += [MESH.spec("f32[4@b]") for _ in range(50)]
    assert spmd.get_spmd_rule("meddles").infer_forward([specs], {})[1][0].dims_mapping == [1]


def test_an_input_that_changes_while_its_rule_runs_is_refused():
    spec = MESH.spec("f32[4]")
    register_with_side_effect(lambda: setattr(spec, "shape", [6]))

    with pytest.raises(spmd.ShardingError, match=r"changed from f32\[4\] to f32\[6\]"):
        spmd.infer("meddles", [spec])


def test_a_rule_that_recurses_is_stopped_whatever_pythons_own_limit():
    spmd.register_rule("endless", lambda op: spmd.infer("endless", X))
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(10**6)
    try:
        with pytest.raises(RecursionError, match="16 levels"):
            spmd.infer("endless", X)
    finally:
        sys.setrecursionlimit(limit)


def test_a_cluster_with_tiny_quantities_is_stored_and_changed(tmp_path):
    tiny = {"memory": "1kB", "inter_node_bandwidth": "2 kB/s", "flops": {"f32": "5 kFLOP/s"}}
    cluster = spmd.Cluster.load("cpu").replace(**tiny).replace(optimizer="sgd")

    spmd.propagate(GRAPH, MESH, cluster=cluster).save(tmp_path / "plan.json")

    loaded = spmd.load_plan(tmp_path / "plan.json").cluster
    assert loaded == cluster
    assert (loaded.memory, loaded.inter_node_bandwidth, loaded.flops) == (1e3, 2e3, {"f32": 5e3})
