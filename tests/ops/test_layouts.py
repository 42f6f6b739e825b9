"""The layouts that a person expects, with no collective unless one is named."""

import pytest

import spmd
from support.layouts import kinds

MESH = spmd.make_mesh(dp=2, tp=4)
ATTENTION = "aten.scaled_dot_product_attention"


def infer(op, args):
    def read(arg):
        if isinstance(arg, list):
            return [read(item) for item in arg]
        return MESH.spec(arg) if isinstance(arg, str) and "[" in arg else arg

    return spmd.infer(op, *map(read, args))


@pytest.mark.parametrize(
    ("op", "args", "expected"),
    [
        ("aten.view", ["f32[4, 8@tp, 3]", [32, 3]], "f32[32@(4,tp), 3]"),
        ("aten.view", ["f32[32@(4,tp), 3]", [4, 8, 3]], "f32[4, 8@tp, 3]"),
        ("aten.view", ["f32[16@(dp,tp)]", [2, 8]], "f32[2@dp, 8@tp]"),
        ("aten.view", ["f32[7@tp, 6]", [7, 2, 3]], "f32[7@tp, 2, 3]"),
        ("aten.view", ["f32[6@dp, 4]", [4, 6]], "f32[4@dp, 6]"),
        ("aten.view", ["f32[?@dp, 8, 64@tp]", [-1, 8, 4, 16]], "f32[?@dp, 8, 4@tp, 16]"),
        ("reshape", ["f32[?@dp, ?, 64@tp]", [0, 0, -1, 16]], "f32[?@dp, ?, 4@tp, 16]"),
        ("aten.split", ["f32[2, 24@(3,tp)]", 8, 1], "f32[2, 8@tp]"),
        ("aten.cat", [["f32[8@tp]", "f32[8@tp]"]], "f32[16@(2,tp)]"),
        ("aten.slice", ["f32[16@tp]", 0, 1, None, 2], "f32[8@tp]"),
        ("aten.repeat", ["f32[8@tp]", [3]], "f32[24@(3,tp)]"),
        ("aten.matmul", ["f32[?@dp, 8@tp]", "f32[8@tp, 2]"], "f32[?@dp, 2]{sum:tp}"),
        ("aten.add.Tensor", ["i64[?@dp, 1]", "bf16[8@tp]"], "bf16[?@dp, 8@tp]"),
        ("aten.amax", ["f32[8@tp, 2@dp]", [0]], "f32[2@dp]{max:tp}"),
        ("aten.mean", ["f32[7@tp]"], "f32[]{sum:tp}"),
        ("aten.zeros_like", ["f32[8@dp]{sum:tp}"], "f32[8@dp]"),
        ("aten._to_copy", ["f32[8]{sum:tp}", "bf16"], "bf16[8]{sum:tp}"),
        (
            "aten.einsum",
            ["bij,bjk->bik", ["f32[2@dp, 3, 8@tp]", "f32[2@dp, 8@tp, 5]"]],
            "f32[2@dp, 3, 5]{sum:tp}",
        ),
        (
            "aten.conv2d",
            ["f32[2@dp, 8@tp, 5, 5]", "f32[6, 8@tp, 3, 3]", "f32[6]"],
            "f32[2@dp, 6, 3, 3]{sum:tp}",
        ),
        ("aten.index_select", ["f32[9@tp, 4]", 0, "i64[6@dp]"], "f32[6@dp, 4]{sum:tp}"),
        ("aten.scatter_add", ["f32[9]", 0, "i64[8@tp]", "f32[8@tp]"], "f32[9]{sum:tp}"),
        (
            "aten._grouped_mm",
            ["bf16[6@dp, 8]", "bf16[4@tp, 8, 16]", "i32[4]"],
            "bf16[6@dp, 16]{sum:tp}",
        ),
        ("aten.nonzero", ["f32[3, 4]"], "i64[?, 2]"),
        (
            ATTENTION,
            ["f32[1, 8@tp, 6@dp, 2]", *["f32[1, 4@tp, 6, 2]"] * 2, None, 0.0, True, None, True],
            "f32[1, 8@tp, 6@dp, 2]",
        ),
    ],
)
def test_free(op, args, expected):
    result = infer(op, args)

    assert (str(result.outputs[0]), result.collectives) == (expected, [])


@pytest.mark.parametrize(
    ("op", "args", "sent"),
    [
        ("aten.softmax", ["f32[8, 100@tp]", -1], [48, 48]),
        ("aten.layer_norm", ["bf16[8, 100@tp]", [100]], [48, 48]),
        ("aten.rms_norm", ["f32[8, 100@tp]", [100]], [48]),
        ("cross_entropy_with_softmax", ["f32[8, 100@tp]", "i64[8, 1]"], [48, 96]),
        ("aten.cross_entropy_loss", ["f32[8@tp, 100]", "i64[8@tp]"], [6]),
    ],
)
def test_statistics_cost_a_few_numbers_a_row(op, args, sent):
    assert [(c.kind, c.bytes) for c in infer(op, args).collectives] == [
        ("all_reduce", n) for n in sent
    ]


@pytest.mark.parametrize(
    ("op", "args", "reason"),
    [
        ("aten.view", ["f32[6@tp, 4]", [24]], "do not line up"),
        ("aten.view", ["f32[?@tp, 4]", [-1]], "needs dim 0 of self whole"),
        ("aten._to_copy", ["f32[]{sum:tp}", "i64"], "cannot carry"),
        ("aten.add", ["f32[]{sum:tp}", 10], "cannot carry"),
        ("aten.sum", ["f32[1]{max:tp}"], "cannot carry"),
    ],
)
def test_not_free(op, args, reason):
    result = infer(op, args)

    assert kinds(result.collectives)
    assert reason in result.collectives[0].reason
