import json

import pytest

import spmd
from support.shared import last_lines, shared_path

MESH = spmd.ProcessMesh([[0, 1, 2], [3, 4, 5]])


def spec(shape, mapping, partial=()):
    attr = spmd.TensorDistAttr()
    attr.process_mesh, attr.dims_mapping = MESH, mapping
    attr._set_partial_dims(list(partial))
    return spmd.DistTensorSpec(shape, attr)


def mappings(answer):
    return [attr.dims_mapping for attrs in answer for attr in attrs]


def test_both_call_styles_agree():
    rule = spmd.get_spmd_rule("matmul")
    x, y, out = spec([64, 32], [0, 1]), spec([32, 48], [-1, -1]), spec([64, 48], [1, 0])
    attrs = {"trans_x": False, "trans_y": False}

    forward, backward = (
        rule.infer_forward(x, y, False, False),
        rule.infer_backward(x, y, out, False, False),
    )

    assert forward == rule.infer_forward([x, y], attrs)
    assert mappings(forward) == [[0, 1], [1, -1], [0, -1]]
    assert (forward[1][0].partial, forward[1][0]._partial_dims()) == ({1: "sum"}, {1})
    assert backward == rule.infer_backward([x, y], [out], attrs)
    assert mappings(backward) == [[1, -1], [-1, 0], [1, 0]]


def test_backward_ignores_the_inputs_mappings():
    answer = spmd.get_spmd_rule("relu").infer_backward(spec([6, 6], [7]), spec([6, 6], [-1, 0]))

    assert mappings(answer) == [[-1, 0], [-1, 0]]


def test_a_repeated_call_sees_changes_and_shares_nothing():
    rule, x = spmd.get_spmd_rule("softmax"), spec([6, 6], [0, 1])
    rule.infer_forward(x, 1)[1][0].dims_mapping = [-1, -1]

    assert mappings(rule.infer_forward(x, 1)) == [[0, -1], [0, -1]]
    assert mappings(rule.infer_forward(x, 0)) == [[-1, 1], [-1, 1]]
    for look_alike in (True, 1.0):
        with pytest.raises(TypeError, match="axis must be an int"):
            rule.infer_forward(x, look_alike)
    x.set_dims_mapping([1, 0])
    assert mappings(rule.infer_forward(x, 1)) == [[1, -1], [1, -1]]
    x.shape = [6, 6, 6]
    with pytest.raises(spmd.ShardingError, match="has rank 3"):
        rule.infer_forward(x, 1)


def test_flat_inputs_give_flat_answers_and_nested_ones_are_kept():
    rule = spmd.get_spmd_rule("reshape")

    assert mappings(rule.infer_forward(spec([6, 6], [-1, 1]), [36])) == [[-1, -1], [-1]]
    _, [out] = rule.infer_forward(MESH.spec("f32[12@(d0,d1), 2]"), [24])
    assert out.multi_dims_mapping == [[0, 1]]


@pytest.mark.parametrize("direction", ["infer_forward", "infer_backward"])
def test_replicated_takes_inputs_and_outputs_and_gathers_everything(direction):
    infer = getattr(spmd.get_spmd_rule("replicated"), direction)

    ins, outs = infer([spec([6], [0]), spec([6], [-1], [1])], [spec([6, 6], [0, 1])])

    assert mappings((ins, outs)) == [[-1], [-1], [-1, -1]]
    assert not ins[1]._is_partial()


@pytest.mark.parametrize("attrs", [{"padding_idx": 1}, {"sparse": True}])
def test_cut_rows_are_refused_where_paddles_kernel_cannot_run_them(attrs):
    ids, table = spec([4], [-1]), spec([6, 6], [0, -1])

    with pytest.raises(spmd.ShardingError, match=next(iter(attrs))):
        spmd.get_spmd_rule("embedding").infer_forward([ids, table], attrs)
    assert spmd.infer("embedding", ids, table, **attrs).collectives == []


def test_soft_labels_on_cut_classes_are_refused_in_forward_only():
    rule = spmd.get_spmd_rule("softmax_with_cross_entropy")
    x, loss = spec([6, 6], [-1, 0]), spec([6, 1], [1, -1])

    with pytest.raises(spmd.ShardingError, match="soft_label=True"):
        rule.infer_forward([x, x], {"soft_label": True})
    assert mappings(rule.infer_backward([x, x], [x, loss], {"soft_label": True})) == [[1, -1]] * 4


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        ("tril", ["[6@d0, 6@d1]"], {}),
        ("concat", [["[12@(d0,d1)]", "[12@(d0,d1)]"]], {}),
        ("aten.slice", ["[8@(2,d0)]"], {"end": 4}),
        ("conv2d", ["[1, 4@d0, 3, 3]", "[4@d0, 2, 3, 3]"], {"groups": 2}),
        ("group_norm", ["[1, 4@d0, 3]"], {"groups": 2}),
        ("flash_attention", ["[1, 6@d0, 1, 4]", "[1, 6, 1, 4]", "[1, 6, 1, 4]"], {}),
        ("batch_norm", ["[6@d0, 3]", "[3]", "[3]"], {}),
    ],
)
def test_a_cut_that_a_stock_kernel_cannot_run_is_resharded(op, inputs, attrs):
    def parsed(text):
        return MESH.spec(f"f32{text}") if isinstance(text, str) else list(map(parsed, text))

    specs = parsed(inputs)

    _, [out, *_] = spmd.get_spmd_rule(op).infer_forward(*specs, **attrs)

    assert set(out.dims_mapping) == {-1}
    assert "@" in str(spmd.infer(op, *specs, **attrs).outputs[0])


def test_the_copies_of_a_tile_are_not_cut():
    answer = spmd.get_spmd_rule("tile").infer_backward(spec([3], [-1]), spec([6], [0]), [2])

    assert mappings(answer) == [[-1], [-1]]


@pytest.mark.parametrize(
    ("op", "others", "attrs"),
    [("squeeze", [], {}), ("batch_norm", [spec([3], [-1])] * 2, {"is_test": True})],
)
def test_a_cut_that_a_stock_kernel_can_run_is_kept(op, others, attrs):
    _, [out, *_] = spmd.get_spmd_rule(op).infer_forward(spec([6, 3], [0, -1]), *others, **attrs)

    assert out.dims_mapping == [0, -1]


@pytest.mark.parametrize(("m", "n", "out"), [(6, 6, [0, -1]), (6, 8, [-1, 0])])
def test_the_larger_dim_of_a_matmul_wins_an_axis(m, n, out):
    answer = spmd.get_spmd_rule("matmul").infer_forward(
        spec([m, 4], [0, -1]), spec([4, n], [-1, 0])
    )

    assert mappings(answer)[-1] == out


@pytest.mark.parametrize(
    "call",
    [lambda f, x: f([x], {}), lambda f, x: f(x), lambda f, x: f(x, False, True, True, -100, -1)],
)
def test_cross_entropy_counts_its_inputs(call):
    with pytest.raises(spmd.ShardingError, match=r"takes 2 inputs \(x, label\), but got 1"):
        call(spmd.get_spmd_rule("cross_entropy_with_softmax").infer_forward, spec([6, 6], [0, -1]))


def test_unknown_names_suggest_near_ones():
    with pytest.raises(spmd.UnknownOpError, match='Did you mean "matmul"'):
        spmd.get_phi_spmd_rule("matmull")
    with pytest.raises(spmd.ShardingError, match='Did you mean "trans_x"'):
        spmd.infer("matmul", spec([6], [0]), spec([6], [0]), transx=True)


@pytest.mark.parametrize(("ops", "suite", "generated"), [("core", 1, 1), ("all", 0.97, 0.97)])
def test_recorded_calls_get_paddles_answers(ops, suite, generated):
    score = json.loads(last_lines("paddle/replay.py", "--ops", ops)[-1])
    share = {group: passed / total for group, (passed, total) in score.items()}

    assert share["plain_suite"] >= suite
    assert share["plain_generated"] >= generated
    assert share["unsound_avoided"] == 1


def test_ordinary_mistakes_are_clear():
    controls, mistakes = last_lines("cases/run_mistakes.py", "spmd")[-2:]

    assert len(set(controls.split()[-1].split("/"))) == 1
    assert mistakes.endswith(" obscure=0 accepted=0 crash=0")


def test_paddles_names_have_rules():
    names = shared_path("paddle/rule_names.txt").read_text().split()

    assert sum(map(spmd.contains_spmd_rule, names)) >= 170
