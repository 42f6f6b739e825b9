"""`check_rule` on gradients and declared all-reduces. Each fault is planted in a right rule."""

import numpy as np
import pytest

import spmd

torch = pytest.importorskip("torch")
aten = torch.ops.aten


def positive(*shape, dtype=torch.float64):
    return (0.5 + torch.rand(shape, generator=torch.Generator().manual_seed(0))).to(dtype)


def register(sharded, method="all_reduce", dims=lambda rows, axis: [rows], **declared):
    """An op on the rows of a matrix, with one all-reduce."""

    @spmd.register_rule("by_row", sharded_kernel=sharded)
    def by_row(op):
        sig = spmd.SignatureBuilder(op)
        rows, axis = sig.map("rows"), sig.stat("axis")
        sig.input("x", [rows, axis])
        sig.output("out", [rows, axis])
        getattr(sig, method)("each row's total", [axis], dims(rows, axis), **declared)
        return sig.build()


def shares(x):
    return x / x.sum(1, keepdims=True)


def sharded_shares(shard, x):
    return x / (yield x.sum(1, keepdims=True))


def assert_wrong(message, op, kernel, *example, **options):
    with pytest.raises(spmd.ShardingError, match=f"(?s)wrong strategy.*{message}"):
        spmd.check_rule(op, kernel, *example, **options)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_every_strategy_is_differentiated_and_the_example_left_alone(mode, requires_grad):
    register(sharded_shares)
    with mode():
        x = positive(4, 5).requires_grad_(requires_grad)
        report = spmd.check_rule("by_row", shares, x)

    assert report.gradients == report.strategies > 10
    assert f"gradients of the {report.gradients}" in str(report)
    assert (x.requires_grad, x.grad) == (requires_grad, None)


@pytest.mark.parametrize(
    ("method", "message"),
    [("all_reduce", "no gradient reaches"), ("all_reduce_constant", "the gradient of x has")],
)
def test_a_detached_statistic_is_caught(method, message):
    def sharded(shard, x):
        return x / (yield x.sum(1, keepdim=True).detach())

    register(sharded, method)

    assert spmd.check_rule("by_row", shares, positive(4, 5), mesh=spmd.make_mesh(x=1)).gradients
    assert_wrong(message, "by_row", shares, positive(4, 5))


@pytest.mark.parametrize(
    ("detaches", "message"), [(False, "none passes through a max"), (True, "the gradient of x has")]
)
def test_a_gradient_through_a_max_is_caught(detaches, message):
    def sharded(shard, x):
        peak = x.amax(1, keepdim=True)
        return x / (yield peak.detach() if detaches else peak)

    register(sharded, op="max")

    assert_wrong(message, "by_row", lambda x: x / x.amax(1, keepdim=True), positive(6, 12))


def test_a_rank_that_would_skip_a_backward_all_reduce_is_caught():
    def sharded(shard, x):
        part = x.sum(1, keepdim=True) if x.numel() else x.new_zeros(len(x), 1)
        return x / (yield part)

    register(sharded)

    assert_wrong(
        r"on ranks \[0, 1\] only, so backward would hang", "by_row", shares, positive(6, 2)
    )


def test_a_count_is_declared_constant_and_then_left_out_of_backward():
    def kernel(x):
        return x / (x > 0).sum(1, keepdim=True)

    def sharded(shard, x):
        return x / (yield (x > 0).sum(1, keepdim=True))

    register(sharded)
    assert_wrong("all_reduce_constant", "by_row", kernel, positive(4, 5))
    register(sharded, "all_reduce_constant")
    assert spmd.check_rule("by_row", kernel, positive(4, 5)).gradients > 10


def test_a_constant_that_takes_a_gradient_is_caught():
    register(sharded_shares, "all_reduce_constant")

    assert_wrong("declared constant", "by_row", shares, positive(4, 5))


def test_a_backward_all_reduce_that_the_first_input_does_not_explain_is_caught():
    def sharded(shard, mask, x):
        return mask * x / (yield x.sum())

    @spmd.register_rule("masked_shares", inputs=("mask", "x"), sharded_kernel=sharded)
    def rule(op):
        sig = spmd.SignatureBuilder(op)
        axis = sig.stat("axis")
        sig.input("mask", [axis])
        sig.input("x", [axis])
        sig.output("out", [axis])
        sig.all_reduce("the total", [axis], [])
        return sig.build()

    example = positive(6) > 1, positive(6)
    assert_wrong("first input", "masked_shares", lambda mask, x: mask * x / x.sum(), *example)


@torch.library.custom_op("spmd_tests::centered_backward", mutates_args=())
def centered_backward(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


centered_backward.register_autograd(lambda ctx, gradient: gradient - gradient.mean(0))


def test_a_hand_written_backward_is_cut_only_where_it_allows():
    spmd.register_rule("spmd_tests::centered_backward", "a b -> a b")
    assert_wrong("gradient of x", "spmd_tests.centered_backward", centered_backward, positive(4, 5))

    spmd.register_rule("spmd_tests::centered_backward", "a! b -> a b")
    report = spmd.check_rule("spmd_tests.centered_backward", centered_backward, positive(4, 5))
    assert report.gradients > 4
    assert report.missed == []


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.5, 0.5)


def test_a_backward_that_is_not_linear_fails_on_a_partial_gradient():
    @spmd.register_rule("both", inputs=("x", "y"), sharded_kernel=lambda shard, x, y: (x, y))
    def rule(op):
        sig = spmd.SignatureBuilder(op)
        a, b = sig.stat("a"), sig.whole()
        sig.input("x", [a])
        sig.input("y", [b])
        sig.output("x", [a])
        sig.output("y", [b])
        return sig.build()

    def sharded(shard, x, y):
        return x, Clipped.apply(y)

    example = positive(4), positive(30)
    assert spmd.check_rule("both", lambda x, y: (x, y), *example).gradients > 4
    spmd.register_rule("both", rule, inputs=("x", "y"), sharded_kernel=sharded)
    assert_wrong("gradient of y", "both", lambda x, y: sharded(None, x, y), *example)


def test_a_backward_that_raises_on_shards_is_caught():
    def sharded(shard, x):
        out = x / (yield x.sum(1, keepdim=True))
        x.zero_()
        return out

    register(sharded)

    assert_wrong("its backward pass fails on shards", "by_row", shares, positive(4, 5))


@torch.library.custom_op("spmd_tests::no_derivative", mutates_args=())
def no_derivative(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


@pytest.mark.parametrize(
    "kernel",
    [no_derivative, lambda x: torch.from_numpy(2 * x.numpy()), lambda x: 2 * x.detach()],
    ids=["no_formula", "through_numpy", "detached"],
)
def test_a_kernel_with_no_derivative_has_its_values_checked(kernel):
    spmd.register_rule("doubled", "a b -> a b")

    report = spmd.check_rule("doubled", kernel, positive(4, 5))

    assert (report.gradients, str(report)) == (0, "doubled: all 17 strategies are right.")


def test_an_input_with_no_derivative_does_not_hide_the_others():
    def kernel(x, scale):
        return centered_backward(x) * torch.from_numpy(scale.numpy())

    spmd.register_rule("scaled", "a, a -> a")

    assert_wrong("gradient of x", "scaled", kernel, positive(6), positive(6))


def test_a_pending_max_has_its_values_checked_but_no_gradient():
    report = spmd.check_rule("aten.amax", aten.amax, positive(4, 5), [1], mesh=spmd.make_mesh(x=2))

    assert (report.strategies, report.gradients) == (4, 2)


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor], ids=["numpy", "torch"])
@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"dims": lambda rows, axis: []}, r"yields shape \[4, 1\], .* have size 1 there"),
        ({"dims": lambda rows, axis: [rows, axis]}, "have size 12 there"),
        ({"dtype": "f32"}, "yields float64, but the rule declares float32"),
    ],
)
def test_an_all_reduce_must_be_as_declared(convert, declared, message):
    register(sharded_shares, **declared)

    assert_wrong(f"each row's total.*{message}", "by_row", shares, convert(positive(4, 5).numpy()))


def test_an_all_reduce_of_a_python_number_is_caught():
    def sharded(shard, x):
        return x / (yield x.sum().item())

    register(sharded)

    assert_wrong("type float, not an array", "by_row", shares, positive(1, 5))


def test_an_all_reduce_with_no_stated_dtype_is_priced_as_f32():
    register(sharded_shares)

    (sent,) = spmd.infer("by_row", spmd.make_mesh(x=2).spec("f64[4, 6@x]")).collectives

    assert sent.bytes == 16


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_passes_when_right_and_fails_when_wrong(dtype):
    x = positive(8, 12, dtype=dtype) - 1
    spmd.register_rule("row_sum", "a b -> a")

    assert spmd.check_rule("row_sum", lambda x: x.sum(1), x).gradients > 10
    assert_wrong("output 0", "row_sum", lambda x: x.mean(1), x)
    assert_wrong("gradient of x", "row_sum", lambda x: centered_backward(x).sum(1), x)


def test_a_nan_may_not_be_hidden():
    def sharded(shard, x):
        return (x / (yield x.sum(1, keepdims=True))).nan_to_num()

    register(sharded)

    assert_wrong("has 0.0 at .*, not nan", "by_row", shares, torch.zeros(4, 5))
