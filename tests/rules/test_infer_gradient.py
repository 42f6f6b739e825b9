"""`infer_gradient`: the layouts that a person expects, and NumPy's verdict on the values."""

import itertools

import numpy as np
import pytest

import spmd

MESH = spmd.make_mesh(dp=2, tp=2)
RNG = np.random.default_rng(0)


def specs(*texts):
    return [MESH.spec(text if text[0] == "i" else f"f32{text}") for text in texts]


def attrs(*texts):
    return [spec.dist_attr for spec in specs(*texts)]


def test_a_bias_gets_its_gradient_once():
    x, weight, bias, out_grad = specs("[4@dp, 6@tp]", "[8, 6]", "[8]", "[4, 8]{sum:tp}")
    rule = spmd.get_spmd_rule("linear")

    needed, gradients = rule.infer_gradient(x, weight, bias, out_grad)

    assert needed == attrs("[4@dp, 6@tp]", "[8, 6@tp]", "[8]{sum:tp}", "[4@dp, 8]")
    assert gradients == attrs("[4@dp, 6@tp]", "[8, 6@tp]{sum:dp}", "[8]{sum:dp}")
    assert rule.infer_gradient([x, weight, bias], [out_grad], {}) == (needed, gradients)


def test_gradients_are_nested_as_the_inputs_are():
    a, b, out_grad = specs("[4, 2]", "[4, 6]", "[4@tp, 8]")

    needed, gradients = spmd.get_spmd_rule("concat").infer_gradient([a, b], out_grad, 1)

    cut = attrs("[4@tp, 2]", "[4@tp, 6]")
    assert (needed, gradients) == ([cut, out_grad.dist_attr], [cut])


@pytest.mark.parametrize("indices", [[], [None], specs("[4, 2]")], ids=["omitted", "none", "given"])
def test_an_output_may_have_no_gradient(indices):
    x, out_grad = specs("[4, 6@tp]", "[4@dp, 2]")

    needed, gradients = spmd.get_spmd_rule("topk").infer_gradient(x, out_grad, *indices, 2, 1)

    assert len(needed) == 2 + len(indices)
    assert gradients == attrs("[4@dp, 6]")


def test_no_gradient_passes_through_a_pending_maximum():
    answer = spmd.get_spmd_rule("max").infer_gradient(*specs("[4@dp, 6@tp]", "[4]"), [1])

    assert answer == (attrs("[4@dp, 6]", "[4@dp]"), attrs("[4@dp, 6]"))


def test_cut_classes_take_the_whole_gradient_of_the_loss():
    x, label, loss_grad = specs("[4@dp, 6@tp]", "i64[4, 1]", "[4, 1]")
    rule = spmd.get_spmd_rule("c_softmax_with_cross_entropy")

    needed, gradients = rule.infer_gradient(x, label, None, loss_grad)

    assert [needed[-1], gradients[0]] == attrs("[4@dp, 1]", "[4@dp, 6@tp]")


def test_replicated_stands_for_any_backward():
    answer = spmd.get_spmd_rule("replicated").infer_gradient(specs("[4@dp]"), specs("[2@tp, 2]"))

    assert answer == (attrs("[4]", "[2, 2]"), attrs("[4]"))


def test_a_wrong_gradient_is_refused():
    x, wrong = specs("[4, 6]", "[6, 4]")
    rule = spmd.get_spmd_rule("relu")

    with pytest.raises(spmd.ShardingError, match=r"gradient of output out: its shape is \[6, 4\]"):
        rule.infer_gradient(x, wrong)
    for gradients in ([], [x, x]):
        with pytest.raises(spmd.ShardingError, match="the gradients of 1 output, but got"):
            rule.infer_gradient(x, *gradients)


def f(*shape):
    return RNG.normal(size=shape)


def gradient(kernel, arrays, out_grad, which):
    """Exact for these kernels, which are of degree 1 in each input."""
    result = np.zeros_like(arrays[which])
    before = (kernel(*arrays) * out_grad).sum()
    for at in np.ndindex(result.shape):
        moved = [array.copy() for array in arrays]
        moved[which][at] += 1
        result[at] = (kernel(*moved) * out_grad).sum() - before
    return result


def shard(array, attr, rank):
    for dim, axis in enumerate(attr.dims_mapping):
        if axis == 0:
            array = np.split(array, 2, dim)[rank]
    return array / 2 if attr.partial else array


@pytest.mark.parametrize(
    ("op", "kernel", "arrays", "options"),
    [
        ("matmul", np.matmul, [f(2, 2, 4), f(4, 2)], []),
        ("linear", lambda x, w, b: x @ w.T + b, [f(2, 4), f(2, 4), f(2)], []),
        ("multiply", np.multiply, [f(2, 1), f(4)], []),
        ("mean_all", np.mean, [f(2, 4)], []),
        ("sum", lambda x: x.sum(1), [f(2, 4)], [[1]]),
        ("roll", lambda x: np.roll(x, 1, 1), [f(2, 4)], [[1], [1]]),
        ("index_select", lambda x, i: x[:, i], [f(2, 4), np.array([3, 3, 0, 1])], [1]),
        (
            "take_along_axis",
            lambda x, i: np.take_along_axis(x, i, 1),
            [f(2, 4), np.array([[3, 3], [0, 2]])],
            [1],
        ),
        (
            "conv2d_transpose",
            lambda x, w: np.einsum("nchw,co->nohw", x, w[..., 0, 0]),
            [f(2, 2, 2, 2), f(2, 2, 1, 1)],
            [],
        ),
        (
            "moe_combine",
            lambda x, w, i: (x[i] * w[..., None]).sum(1),
            [f(4, 2), f(2, 2), np.array([[3, 0], [1, 2]])],
            [],
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_ranks_own_backward_gives_the_gradient(op, kernel, arrays, options):
    mesh, out_grad = spmd.make_mesh(tp=2), f(*np.shape(kernel(*arrays)))
    tensors = [*arrays, np.asarray(out_grad)]
    floats = [i for i, array in enumerate(arrays) if array.dtype == float]
    for cut, dim in ((i, dim) for i, each in enumerate(tensors) for dim in range(each.ndim)):
        given = [mesh.spec(f"{each.dtype.kind}64{list(each.shape)}") for each in tensors]
        given[cut].dims_mapping = [0 if d == dim else -1 for d in range(given[cut].ndim)]

        needed, gradients = spmd.get_spmd_rule(op).infer_gradient(*given, *options)

        ranks = [
            [shard(t, attr, r) for t, attr in zip(tensors, needed, strict=True)] for r in (0, 1)
        ]
        for which, rank in itertools.product(floats, (0, 1)):
            terms = [gradient(kernel, local[:-1], local[-1], which) for local in ranks]
            whole = gradient(kernel, arrays, out_grad, which)
            if gradients[which].partial:
                np.testing.assert_allclose(sum(terms), whole, atol=1e-9)
            else:
                np.testing.assert_allclose(
                    terms[rank], shard(whole, gradients[which], rank), atol=1e-9
                )
