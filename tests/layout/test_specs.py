import copy
import pickle
import random

import numpy as np
import pytest

import spmd
from support.layouts import MESHES, random_layout

MESH = spmd.make_mesh(dp=2, tp=4)


def test_a_mesh_from_ids_equals_one_from_sizes():
    mesh = spmd.ProcessMesh([[0, 1, 2, 3], [4, 5, 6, 7]], dim_names=["dp", "tp"])

    assert mesh == MESH == spmd.ProcessMesh(np.arange(8).reshape(2, 4), ("dp", "tp"))
    assert (mesh.shape, mesh.dim_names, mesh.size) == ([2, 4], ["dp", "tp"], 8)
    assert mesh != spmd.make_mesh(tp=4, dp=2)


def test_a_spec_shows_its_parts():
    x = MESH.spec("bfloat16[8@dp, 512, 1024@tp]")

    assert (x.shape, x.dtype, str(x.layout)) == ([8, 512, 1024], "bf16", "[dp, _, tp]")
    assert x.dist_attr.dims_mapping == [0, -1, 1]
    assert x.local_shape(7) == [4, 512, 256]


@pytest.mark.parametrize(
    "text",
    ["f32[]", "i64[?@dp, 16]", "f32[8@(tp,dp), 3]", "f32[8]{max:dp,tp}", "?[48@(dp,3,tp)]"],
)
def test_text_is_canonical(text):
    assert str(MESH.spec(text)) == text


def test_random_specs_survive_text_pickle_and_copy():
    rng = random.Random(0)
    for _ in range(200):
        mesh = rng.choice(MESHES)
        layout = random_layout(rng, mesh, [48, 7], "min", strided=True)
        x = spmd.distribute(np.zeros((48, 7)), mesh, layout).spec

        assert mesh.spec(str(x)) == pickle.loads(pickle.dumps(x)) == copy.deepcopy(x) == x
        assert pickle.loads(pickle.dumps((x.layout, x.dist_attr))) == (x.layout, x.dist_attr)


@pytest.mark.parametrize("layout", ["[dp,_]", " [ dp , None ] ", "[(dp,), -]", ("dp", None)])
def test_layouts_take_several_spellings(layout):
    assert str(spmd.distribute(np.zeros((4, 4)), MESH, layout).spec) == "f64[4@dp, 4]"


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("[tp]", [[0, 1], [2, 3], [4, 5], []] * 2),
        ("[(dp,tp)]", [[0], [1], [2], [], [3], [4], [5], []]),
        ("[(3,dp)]", [[0, 2, 4]] * 4 + [[1, 3, 5]] * 4),
    ],
)
def test_shards_are_nested_chunks(layout, expected):
    x = spmd.distribute(np.arange(6), MESH, layout)

    assert [x.local(rank).tolist() for rank in range(8)] == expected


def test_ranks_are_process_ids():
    x = spmd.ProcessMesh([9, 4], ["x"]).spec("f32[3@x]")

    assert (x.local_shape(9), x.local_shape(4)) == ([2], [1])
    with pytest.raises(spmd.ShardingError, match="rank 0 is not in mesh"):
        x.local_shape(0)


def test_dims_mapping_refuses_to_lose_information():
    nested, strided = MESH.spec("f32[8@(tp,dp), 2]"), MESH.spec("f32[24@(3,tp)]")

    assert nested.dist_attr.multi_dims_mapping == [[1, 0], []]
    with pytest.raises(spmd.ShardingError, match="multi_dims_mapping"):
        _ = nested.dist_attr.dims_mapping
    with pytest.raises(spmd.ShardingError, match="strided"):
        _ = strided.dist_attr.multi_dims_mapping


def test_an_attr_may_get_its_mesh_after_its_mapping():
    attr = spmd.TensorDistAttr()
    attr.multi_dims_mapping = [[1, 0], []]
    attr.process_mesh = MESH

    assert spmd.DistTensorSpec([8, 2], attr, "f32") == MESH.spec("f32[8@(tp,dp), 2]")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("f33[8]", "unknown dtype"),
        ("f32[8@pp]", 'no axis "pp"'),
        ("f32[8@tp, 8@tp]", "used twice"),
        ("f32[8@tp]{sum:tp}", "both cuts a dim and is partial"),
        ("f32[8]{avg:tp}", "A mean is a sum"),
        ("f32[8", 'expected "," or "]" at the end'),
        ("f32[8] x", "the end of the text"),
        ("f32[-3]", "negative size -3"),
        ("f32[10@(3,tp)]", "must divide its dim evenly"),
        ("f32[99999999999999999999]", "overflow"),
        ("f32[4294967296, 4294967296]", "overflow"),
        (f"f32[{'1,' * 65}]", "at most 64"),
    ],
)
def test_bad_text_is_explained(text, message):
    with pytest.raises(spmd.ShardingError, match=message):
        MESH.spec(text)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: spmd.ProcessMesh([[0, 1], [2]]), spmd.ShardingError, "ragged"),
        (lambda: spmd.ProcessMesh([[0, 1], 2]), spmd.ShardingError, "ragged"),
        (lambda: spmd.ProcessMesh([0, 0]), spmd.ShardingError, "id 0 appears twice"),
        (lambda: spmd.ProcessMesh([0.5]), TypeError, "must be an int, got float"),
        (lambda: spmd.ProcessMesh([0], "x"), TypeError, "dim_names must be a list"),
        (lambda: spmd.ProcessMesh(), TypeError, "missing the argument mesh"),
        (lambda: spmd.make_mesh(), spmd.ShardingError, "at least one axis"),
        (lambda: spmd.make_mesh(dp=0), spmd.ShardingError, "dp must be at least 1"),
        (lambda: spmd.make_mesh(a=2**40, b=2**40), spmd.ShardingError, "too large"),
        (lambda: spmd.DistTensorSpec([2**70]), spmd.ShardingError, "overflows"),
        (lambda: spmd.DistTensorSpec([2], None), TypeError, "TensorDistAttr, got None"),
        (lambda: MESH.spec(3), TypeError, "must be a str, got int"),
        (lambda: MESH.spec("f32[2]").local_shape(), TypeError, "missing the argument rank"),
    ],
)
def test_bad_values_are_refused_where_they_are_made(make, error, message):
    with pytest.raises(error, match=message):
        make()
