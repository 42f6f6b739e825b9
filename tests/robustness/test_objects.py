"""The compiled classes behave as Python's own do."""

import copy
import gc
import pickle
import re
import sys
import weakref

import pytest

import spmd
from spmd import _core
from support.shared import ROOT

MESH = spmd.make_mesh(a=2, b=2)
X = MESH.spec("f32[4@a, 4]")
CONSTRUCTED = [spmd.ProcessMesh, spmd.TensorDistAttr, spmd.DistTensorSpec, spmd.SignatureBuilder]


class Tagged(spmd.DistTensorSpec):
    def __init__(self, tag, spec):
        super().__init__(spec)
        self.tag = tag


def test_a_subclass_serves_wherever_its_base_does():
    x, rule = Tagged("x", X), spmd.get_spmd_rule("relu")

    assert (x.tag, x, hash(x)) == ("x", X, hash(X))
    assert spmd.infer("relu", x).outputs == [X]
    for _ in range(4):  # From the third call on, the cache answers.
        assert rule.infer_forward(x)[1] == [X.dist_attr]
    assert pickle.loads(pickle.dumps(x)) == copy.deepcopy(x) == X


def test_a_subclass_in_a_cycle_is_collected():
    x = Tagged(None, X)
    x.tag, reference = x, weakref.ref(x)

    del x
    gc.collect()

    assert reference() is None


@pytest.mark.parametrize("base", CONSTRUCTED)
def test_a_subclass_must_call_the_init_of_its_base(base):
    forgetful = type("Forgetful", (base,), {"__init__": lambda self: None})

    with pytest.raises(TypeError, match=rf"{base.__name__}.__init__\(\) must be called"):
        forgetful()


def test_an_argument_whose_init_has_not_run_is_refused():
    empty = Tagged.__new__(Tagged)

    with pytest.raises(TypeError, match="before its __init__"):
        spmd.infer("relu", empty)
    with pytest.raises(TypeError, match="before its __init__"):
        _ = empty.dist_attr


@pytest.mark.parametrize("kind", [_core.Shard, spmd.Layout, spmd.Inference, spmd.SpmdRule])
def test_a_class_that_only_functions_make_cannot_be_called(kind):
    with pytest.raises(TypeError, match="No constructor"):
        kind()


def test_new_gives_no_uninitialised_object_of_a_class_that_pybind11_makes():
    with pytest.raises(TypeError):
        _core.Problem.__new__(_core.Problem)


def test_a_second_init_changes_nothing():
    x = spmd.DistTensorSpec(X)

    x.__init__([3])

    assert x == X


def test_a_method_refuses_another_class_as_self():
    with pytest.raises(TypeError, match="DistTensorSpec"):
        spmd.DistTensorSpec.local_shape(MESH, 0)


def test_dist_attr_is_one_live_view_of_its_spec():
    x = spmd.DistTensorSpec(X)
    view, seen = x.dist_attr, []

    view.dims_mapping = [-1, 1]
    assert x.dist_attr is view
    assert x == MESH.spec("f32[4, 4@b]")

    reference = weakref.ref(view, lambda _: seen.append(x.dist_attr))
    del view
    assert reference() is None
    assert seen[0].dims_mapping == [-1, 1]


def test_making_objects_leaks_no_reference():
    kinds = [spmd.DistTensorSpec, spmd.TensorDistAttr, spmd.Inference, Tagged]
    gc.collect()
    before = list(map(sys.getrefcount, kinds))

    for _ in range(100):
        assert spmd.infer("relu", Tagged(None, X)).outputs[0].dist_attr.dims_mapping == [0, -1]

    assert list(map(sys.getrefcount, kinds)) == before


def test_the_bindings_use_no_internals_of_pybind11():
    sources = "".join(path.read_text() for path in (ROOT / "csrc/bindings").iterdir())

    assert re.findall(r"\bdetail::\w+|pybind11/detail", sources) == []


def test_an_object_in_reused_memory_has_nothing_of_the_last_one():
    rule, calls = spmd.get_spmd_rule("relu"), []
    held = [rule.infer_forward(X)[1][0] for _ in range(100)]
    references = [weakref.ref(attr, calls.append) for attr in held[::2]]

    held = None
    held = [rule.infer_forward(MESH.spec("f32[4, 4@b]"))[1][0] for _ in range(100)]

    assert len(calls) == 50 and [reference() for reference in references] == [None] * 50
    assert {tuple(attr.dims_mapping) for attr in held} == {(-1, 1)}
    assert len(set(map(id, held))) == 100
