"""Rules called with Paddle's own specs, compared with the installed Paddle."""

import importlib.util
import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

import spmd
from support.paddle_calls import gradient_calls, placed, single_cuts, spec, view
from support.shared import ROOT, shared_path


@pytest.fixture(scope="module")
def paddle():
    return pytest.importorskip("paddle", reason="paddlepaddle is not installed")


def both(paddle, op, method, *args):
    rules = spmd.get_spmd_rule(op), paddle.base.core.get_phi_spmd_rule(op)
    return [view(getattr(rule, method)(*args)) for rule in rules]


def test_importing_spmd_and_calling_a_rule_does_not_load_paddle():
    code = (
        "import sys, spmd; x = spmd.make_mesh(tp=2).spec('f32[4@tp]');"
        "spmd.get_spmd_rule('relu').infer_gradient(x, x); sys.exit('paddle' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0


def test_the_answer_is_made_of_paddles_attrs(paddle):
    x, y = spec(paddle, [8, 4], [0, 1]), spec(paddle, [4, 6])
    rule = spmd.get_spmd_rule("matmul")

    ours = rule.infer_forward(x, y, False, False)

    theirs = paddle.base.core.get_phi_spmd_rule("matmul").infer_forward(x, y, False, False)
    assert ours == theirs
    assert ours[1][0].process_mesh.dim_names == ["dp", "tp"]
    assert rule.infer_forward([x, y], {"trans_x": False}) == rule.infer_forward(x=x, y=y) == theirs
    assert view(rule.infer_gradient(x, y, spec(paddle, [8, 6]))[1]) == [
        ([[0], [1]], []),
        ([[1], []], [0]),
    ]


def test_a_spec_that_is_changed_is_read_again(paddle):
    x, rule = spec(paddle, [8, 4], [0, -1]), spmd.get_spmd_rule("relu")
    rule.infer_forward(x)[1][0].dims_mapping = [1, -1]
    assert rule.infer_forward(x)[1][0].dims_mapping == [0, -1]

    x.set_dims_mapping([-1, 1])

    assert rule.infer_forward(x)[1][0].dims_mapping == [-1, 1]


def test_a_pending_sum_is_read(paddle):
    x = spec(paddle, [8, 4], [0, -1], partial=[1])

    ours, theirs = both(paddle, "transpose", "infer_forward", x, [1, 0])

    assert ours == theirs == [[([[0], []], [1])], [([[], [0]], [1])]]


def test_a_pending_maximum_is_never_called_a_sum(paddle):
    x = spec(paddle, [8, 4], [0, 1])

    ours, theirs = both(paddle, "max", "infer_forward", x, [1], False)

    assert ours == [[([[0], []], [])], [([[0]], [])]] != theirs


def with_nested_cuts(paddle, shape, mapping):
    attr = paddle.base.core.TensorDistAttr()
    attr.process_mesh, attr.multi_dims_mapping = spec(paddle, []).process_mesh(), mapping
    return attr, paddle.base.core.DistTensorSpec(shape, attr)


def test_nested_cuts_are_kept_unless_they_lead_to_a_stride(paddle):
    _, x = with_nested_cuts(paddle, [6, 8], [[], [0, 1]])

    assert view(spmd.get_spmd_rule("relu").infer_forward(x)[1]) == [([[], [0, 1]], [])]
    assert view(spmd.get_spmd_rule("reshape").infer_forward(x, [48])[1]) == [([[]], [])]


def test_what_cannot_be_read_is_refused(paddle):
    attr, x = with_nested_cuts(paddle, [8], [[0]])
    attr._set_split_factor(0, 2)
    rule = spmd.get_spmd_rule("add")

    with pytest.raises(spmd.ShardingError, match=r"add: .* split factor"):
        rule.infer_forward(x, paddle.base.core.DistTensorSpec([8], attr))
    with pytest.raises(TypeError, match="both Paddle's specs and spmd's"):
        rule.infer_forward(x, spmd.make_mesh(a=2, b=2).spec("f32[8]"))
    with pytest.raises(spmd.ShardingError, match=r"gradient rule.*\(x, indices, out_grad\)"):
        spmd.get_spmd_rule("topk").infer_backward(x, x, 2, 0)


def test_our_specs_keep_reverse_inference():
    mesh = spmd.make_mesh(dp=2, tp=2)
    weight, ids, out = map(mesh.spec, ("f32[8, 8]", "i64[4]", "f32[4@dp, 8@tp]"))

    answer = spmd.get_spmd_rule("c_embedding").infer_backward(weight, ids, out, 0)

    assert view(answer) == [[([[], [1]], []), ([[0]], [])], [([[0], [1]], [])]]


def test_operands_are_listed_as_paddle_lists_them(paddle):
    x, y, bias = spec(paddle, [8, 8], [0, -1]), spec(paddle, [8, 8], [-1, 1]), spec(paddle, [8])
    ids, empty = spec(paddle, [8, 2]), paddle.base.core.DistTensorSpec()
    for op, method, *args in [
        ("dropout", "infer_forward", x),
        ("dropout", "infer_backward", x, y),
        ("pow", "infer_backward", x, y),
        ("fused_dropout_add", "infer_backward", x, y, y, spec(paddle, [2])),
        ("linear_v2", "infer_forward", x, y, bias, False),
        ("fused_gemm_epilogue", "infer_forward", x, y, bias, False, False, "none"),
        ("batch_norm", "infer_forward", spec(paddle, [2, 8, 2, 2]), *[bias] * 4),
        ("fused_linear_param_grad_add", "infer_forward", x, y, empty, empty, True, False),
        ("moe_combine", "infer_forward", y, spec(paddle, [8, 2]), ids),
        (
            "c_softmax_with_multi_label_cross_entropy",
            "infer_forward",
            *(spec(paddle, [8, 8], [0, 1]), ids, ids, -100, True, 0, 2),
        ),
        (
            "roi_align",
            "infer_forward",
            *(spec(paddle, [8, 4, 6, 6], [0, 1, -1, -1]), spec(paddle, [6, 4], [0, -1]), bias),
            *(2, 2, 1.0, -1, True),
        ),
    ]:
        ours, theirs = both(paddle, op, method, *args)
        assert ours == theirs, op


def cuts(*tensors, dims):
    return {(tensor, dim) for tensor in tensors for dim in dims}


# The (tensor, dim) whose cut gets another answer here. Each kind is in the docs' table of
# differences; test_infer_gradient.py judges our answers by their values.
DIFFERING = {
    "c_embedding": {(0, 1), (2, 2)},
    "index_put": {(0, 1)},
    "instance_norm": {(0, 1)},
    "take_along_axis": {(2, 1)},
    "conv2d_transpose": cuts(0, 1, dims=range(4)) | cuts(2, dims=(2, 3)),
    "conv3d": cuts(0, 1, dims=range(5)) | cuts(2, dims=(2, 3, 4)),
    "depthwise_conv2d": cuts(0, 1, 2, dims=range(4)) - {(0, 1), (1, 1)},
    "moe_combine": cuts(0, 1, 2, 3, dims=range(2)),
}


def test_infer_backward_is_the_gradient_rule_where_paddles_is(paddle):
    for op, args in gradient_calls(paddle).items():
        differing, compared = set(), 0
        for cut, mappings in single_cuts(args):
            call = placed(paddle, args, mappings)
            ours = view(spmd.get_spmd_rule(op).infer_backward(*call))
            try:
                theirs = view(paddle.base.core.get_phi_spmd_rule(op).infer_backward(*call))
            except (ValueError, RuntimeError):  # It wants operands that agree already.
                continue
            compared += 1
            if ours != theirs:
                differing.add(cut)
        assert compared and differing == DIFFERING.get(op, set()), op


@pytest.mark.parametrize(
    ("op", "mappings"),
    [
        ("argsort", [[0, -1, 1]] * 3),
        ("bmm", [[0, 1, -1], [0, -1, -1], [0, 1, -1]]),
        ("c_embedding", [[0, -1], [1, -1], [1, -1, -1]]),
        ("c_embedding", [[-1, 0], [1, -1], [1, -1, 0]]),
        ("conv2d_transpose", [[0, -1, -1, -1], [-1, 1, -1, -1], [0, 1, -1, -1]]),
        ("conv3d", [[0, -1, -1, -1, -1], [1, -1, -1, -1, -1], [0, 1, -1, -1, -1]]),
    ],
)
def test_operands_that_agree_get_paddles_gradients(paddle, op, mappings):
    call = placed(paddle, gradient_calls(paddle)[op], mappings)

    ours, theirs = both(paddle, op, "infer_backward", *call)

    assert ours == theirs


def test_the_gradient_of_dispatch_follows_the_features(paddle):
    """Paddle's own rule cannot be called from Python, which passes no 64-bit attr."""
    choices, slots = spec(paddle, [8, 2]), spec(paddle, [16, 6], [0, 1])
    args = choices, spec(paddle, [2, 8]), choices, slots, choices, 2, 4, True

    needed, gradients = view(spmd.get_spmd_rule("moe_gate_dispatch").infer_backward(*args))

    whole, term, cut = ([[], []], []), ([[], []], [1]), ([[], [1]], [])
    assert (needed, gradients) == ([whole, whole, whole, cut, term], [cut, term])


def test_the_docs_name_the_ops_with_a_gradient_rule():
    from spmd._paddle.gradients import FORMS

    table = (ROOT / "docs/paddle.md").read_text().split("| Ops | Takes |")[1].split("\n\n")[0]

    assert set(re.findall(r"`(\w+)`", table)) == set(FORMS)


def test_recorded_calls_score_as_with_our_specs(paddle):
    found = importlib.util.spec_from_file_location("replay", shared_path("paddle/replay.py"))
    replay = importlib.util.module_from_spec(found)
    found.loader.exec_module(replay)
    engine = SimpleNamespace(**vars(replay.load_engine("paddle")))
    engine.get_phi_spmd_rule = spmd.get_spmd_rule

    for call in map(json.loads, shared_path("paddle/calls.jsonl").read_text().splitlines()):
        if verdict := replay.judge(spmd, call):
            assert replay.judge(engine, call)[:2] == verdict[:2], call["id"]
