"""The foreach ops and the fused optimizers."""

import math

import pytest

import spmd

torch = pytest.importorskip("torch")
aten = torch.ops.aten
MESH = spmd.make_mesh(
    x=4
)  # It leaves one rank none of the first tensor, and another none of the second.
SHAPES = [(5, 3), (2, 4), (6,)]


def tensors(shapes=SHAPES):
    return [torch.rand(shape, dtype=torch.float64) * 0.8 + 0.1 for shape in shapes]


def kernel(op):
    """An in-place op returns nothing, and its rule gives the lists that it writes."""
    written = [a.alias_info is not None for a in op._schema.arguments]

    def run(*args, **kwargs):
        # PyTorch's derivative of addcdiv indexes each tensor by its place in the list.
        with torch.set_grad_enabled("addcdiv" not in str(op)):
            results = op(*args, **kwargs)
        return results or tuple(arg for arg, is_kept in zip(args, written, strict=False) if is_kept)

    return run


def overloads(prefix):
    names = [name[5:] for name in spmd.rule_names() if name.startswith(f"aten.{prefix}")]
    ops = [getattr(getattr(aten, n), each) for n in names for each in getattr(aten, n).overloads()]
    return [op for op in ops if not any(a.is_out for a in op._schema.arguments)]


def argument(parameter):
    if parameter.name == "scalars" and str(parameter.type) == "Tensor":
        return torch.tensor([0.5, 2.0, 3.0], dtype=torch.float64)
    return {
        "List[Tensor]": tensors(),
        "List[number]": [0.5, 2.0, 3.0],
        "Tensor": torch.tensor(1.5, dtype=torch.float64),
        "number": 1.5,
    }[str(parameter.type)]


def test_every_overload_of_the_foreach_ops():
    torch.manual_seed(0)
    ops = overloads("_foreach_")
    for op in ops:
        example = [argument(a) for a in op._schema.arguments if not a.has_default_value()]

        report = spmd.check_rule(str(op), kernel(op), *example, mesh=MESH, find_missed=False)

        assert report.strategies > 1, op
    assert len(ops) > 130


@pytest.mark.parametrize("order", [0, 1, 3, math.inf, -math.inf])
def test_norms_of_a_list(order):
    report = spmd.check_rule("aten._foreach_norm", aten._foreach_norm, tensors(), order, mesh=MESH)

    assert report.strategies == 2


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("op", overloads("_fused_adam") + overloads("_fused_sgd"), ids=str)
def test_fused_optimizers(op, has_state):
    lr = torch.tensor(0.1) if op._overloadname == "tensor_lr" else 0.1
    settings = {"lr": lr, "weight_decay": 0.1, "maximize": False}
    state = [tensors() if has_state else []]
    if "adam" in str(op):
        state = [tensors(), tensors(), *state, [torch.tensor(2.0) for _ in SHAPES]]
        settings |= {"beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "amsgrad": has_state}
    else:
        settings |= {"momentum": 0.9 * has_state, "dampening": 0.0, "nesterov": False}
        settings |= {"is_first_step": False}

    report = spmd.check_rule(
        str(op), kernel(op), tensors(), tensors(), *state, mesh=MESH, find_missed=False, **settings
    )

    assert report.strategies == 3


def test_tensors_of_different_sizes_keep_their_cuts():
    xs = [MESH.spec(text) for text in ("f32[50257@x, 8]", "bf16[7@x]", "f32[]")]

    result = spmd.infer("aten._foreach_mul_", xs, 0.5)

    assert (result.outputs, result.collectives) == (xs, [])


def test_no_tensor_that_is_written_is_moved():
    xs = [MESH.spec("f32[8@x, 8]"), MESH.spec("f32[8, 8@x]")]

    with pytest.raises(spmd.ShardingError, match="one call for each layout"):
        spmd.infer("aten._foreach_mul_", xs, 0.5)
    assert len(spmd.infer("aten._foreach_mul", xs, 0.5).collectives) == 1


def test_lists_of_different_lengths_are_refused():
    x = MESH.spec("f32[8]")

    with pytest.raises(spmd.ShardingError, match="scalars needs 2 entries, got 1"):
        spmd.infer("aten._foreach_add", [x, x], [1.0])
