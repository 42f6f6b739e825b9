"""Each primitive keeps the cuts that it can, and no others."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import spmd

MESH = spmd.make_mesh(a=2)
NHWC = ("NHWC", "HWIO", "NHWC")
WINDOW = (1, 3, 3, 1), (1, 1, 1, 1), "SAME"


def conv(x, w, strides=(1, 1), padding="SAME", **more):
    return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=NHWC, **more)


def draw(x):
    key = jax.random.fold_in(jax.random.split(jax.random.PRNGKey(0))[1], 3)
    return x * jax.random.bernoulli(key, 0.5, x.shape) + jax.random.normal(key, x.shape)


# A function, its arguments, and its result if that takes no collective.
CASES = [
    (lambda x: jnp.clip(jax.nn.gelu(x) ** 3, 0, 1) % 2, "f32[4@a, 6]", "f32[4@a, 6]"),
    (lambda x: lax.clamp(0.0, x, 1.0).astype(jnp.bfloat16), "f32[4, 6@a]", "bf16[4, 6@a]"),
    (lambda i, x: lax.select_n(i // 2, x, -x, x + 1), "i32[4@a]; f32[4@a]", "f32[4@a]"),
    (lambda x: jax.nn.softmax(x), "f32[4@a, 6]", "f32[4@a, 6]"),
    (lambda x: jax.nn.softmax(x), "f32[4, 6@a]", None),
    (lambda x, y: x @ y, "f32[4, 6@a]; f32[6@a, 2]", "f32[4, 2]{sum:a}"),
    (
        lambda x, y: jnp.einsum("ibk,kjb->bij", x, y),
        "f32[2, 4@a, 6]; f32[6, 8, 4@a]",
        "f32[4@a, 2, 8]",
    ),
    (
        lambda x, y: jnp.einsum("ibk,kjb->bij", x, y),
        "f32[2, 4, 6]; f32[6, 8@a, 4]",
        "f32[4, 2, 8@a]",
    ),
    (lax.ragged_dot, "f32[8, 4]; f32[2, 4, 6@a]; i32[2]", "f32[8, 6@a]"),
    (lambda x: x.max(1), "f32[4, 6@a]", "f32[4]{max:a}"),
    (lambda x: (x > 0).any(0) & (x < 1).all(0), "f32[4, 6@a]", "bool[6@a]"),
    (lambda x: x.argmax(0), "f32[4, 6@a]", "i32[6@a]"),
    (lambda x: x.argmin(1), "f32[4, 6@a]", None),
    (lambda x: lax.cummax(x.cumsum(1), 1), "f32[4@a, 6]", "f32[4@a, 6]"),
    (lambda x: x.cumsum(1), "f32[4, 6@a]", None),
    (lambda x: jnp.argsort(x, 0), "f32[4, 6@a]", "i32[4, 6@a]"),
    (lambda x: lax.top_k(x, 2)[1], "f32[4@a, 6]", "i32[4@a, 2]"),
    (lambda x: lax.top_k(x, 2)[0], "f32[4, 6@a]", None),
    (lambda x: lax.reshape(x, (24,), (1, 0)), "f32[4, 6@a]", "f32[24@a]"),
    (lambda x: jnp.tile(x[:, None], (1, 3, 2)), "f32[4@a, 6]", "f32[4@a, 3, 12]"),
    (lambda x: jnp.stack(jnp.unstack(x), 1), "f32[4, 6@a]", "f32[6@a, 4]"),
    (lambda x: jnp.concatenate(jnp.split(x, [1], 1)[::-1], 1), "f32[4@a, 6]", "f32[4@a, 6]"),
    (lambda x: x[:, ::-2], "f32[4@a, 6]", "f32[4@a, 3]"),
    (lambda x: x[1:], "f32[4@a, 6]", None),
    (lambda x: lax.pad(x, 0.0, [(0, 0, 0), (1, -2, 1)]), "f32[4@a, 6]", "f32[4@a, 10]"),
    (lambda x: lax.pad(x, 0.0, [(1, -1, 0), (0, 0, 0)]), "f32[4@a, 6]", None),
    (lambda x: jnp.tril(x) + jnp.eye(4), "f32[4@a, 4]", "f32[4@a, 4]"),
    (lambda x: lax.bitcast_convert_type(x, jnp.uint8), "f32[4@a]", "u8[4@a, 4]"),
    (lambda x: jnp.fft.irfft(jnp.fft.rfft(x)), "f32[4@a, 6]", "f32[4@a, 6]"),
    (lambda x: jnp.fft.fft(x), "f32[4, 6@a]", None),
    (draw, "f32[4@a, 6]", "f32[4@a, 6]"),
    (lambda x, i: x[i], "f32[8, 6]; i32[4@a, 2]", "f32[4@a, 2, 6]"),
    (lambda x, i: x[i], "f32[8@a, 6]; i32[4, 2]", "f32[4, 2, 6]{sum:a}"),
    (lambda x, i: x[:, i], "f32[8@a, 6, 2]; i32[4]", "f32[8@a, 4, 2]"),
    (lambda x, i: x[i, :, i], "f32[8, 6@a, 2]; i32[4]", "f32[4, 6@a]"),
    (lambda x, i: x[i, :2], "f32[8, 6]; i32[4@a]", "f32[4@a, 2]"),
    (lambda x, i: jnp.take_along_axis(x, i, 0), "f32[8, 6@a]; i32[2, 6@a]", "f32[2, 6@a]"),
    (jax.vmap(lambda x, i: x[i]), "f32[4@a, 8, 6]; i32[4@a]", "f32[4@a, 6]"),
    (jax.vmap(lambda x, i: lax.dynamic_slice(x, [i], [2])), "f32[4@a, 6]; i32[4@a]", "f32[4@a, 2]"),
    (lambda x, i: x.at[:, i, :2].add(1), "f32[4@a, 6, 3]; i32[5]", "f32[4@a, 6, 3]"),
    (lambda x, i: x[:, i], "f32[4@a, 6]; i32[]", "f32[4@a]"),
    (
        lambda x, y, i: lax.dynamic_update_slice(x, y, (0, i)),
        "f32[4@a, 6]; f32[4@a, 1]; i32[]",
        "f32[4@a, 6]",
    ),
    (
        lambda x, y, i: lax.dynamic_update_slice(x, y, (0, i)),
        "f32[4, 6@a]; f32[4, 2@a]; i32[]",
        None,
    ),
    (lambda x: x.at[:, 1:3].set(0), "f32[4@a, 6]", "f32[4@a, 6]"),
    (lambda x, i: jax.ops.segment_sum(x, i, 3), "f32[8@a, 6]; i32[8@a]", "f32[3, 6]{sum:a}"),
    (lambda x, i, y: x.at[:, i].set(y), "f32[4@a, 6]; i32[2]; f32[4@a, 2]", "f32[4@a, 6]"),
    (lambda x, i, y: x.at[i].set(y), "f32[4, 6]; i32[2@a]; f32[2@a, 6]", None),
    (jax.vmap(lambda x, i: x.at[i].mul(2)), "f32[4@a, 6]; i32[4@a, 2]", "f32[4@a, 6]"),
    (conv, "f32[4@a, 8, 8, 2]; f32[3, 3, 2, 6]", "f32[4@a, 8, 8, 6]"),
    (lambda x, w: conv(x, w, (2, 2)), "f32[4, 8, 8, 2]; f32[3, 3, 2, 6@a]", "f32[4, 4, 4, 6@a]"),
    (
        lambda x, w: conv(x, w, feature_group_count=2),
        "f32[4, 8, 8, 2@a]; f32[3, 3, 1, 6@a]",
        "f32[4, 8, 8, 6@a]",
    ),
    (
        lambda x, w: conv(x, w, padding=[(-1, 0), (2, 2)], lhs_dilation=(2, 2)),
        "f32[4, 4, 4, 2@a]; f32[3, 3, 2@a, 6]",
        "f32[4, 4, 9, 6]{sum:a}",
    ),
    (
        lambda x: lax.reduce_window(x, -jnp.inf, lax.max, *WINDOW),
        "f32[4, 8, 8, 2@a]",
        "f32[4, 8, 8, 2@a]",
    ),
    (
        jax.grad(lambda x: lax.reduce_window(x, -jnp.inf, lax.max, *WINDOW).sum()),
        "f32[4@a, 8, 8, 2]",
        "f32[4@a, 8, 8, 2]",
    ),
    (lambda x: lax.reduce_window(x, 0.0, lax.add, (2,), (2,), "VALID"), "f32[8]", "f32[4]"),
]


@pytest.mark.parametrize(("fn", "operands", "expected"), CASES, ids=[c[1] for c in CASES])
def test_a_cut_passes_through_just_where_it_can(fn, operands, expected):
    specs = [MESH.spec(text) for text in operands.split("; ")]
    dtypes = {"f32": jnp.float32, "i32": jnp.int32}
    shapes = [jax.ShapeDtypeStruct(spec.shape, dtypes[spec.dtype]) for spec in specs]

    graph = spmd.jax.capture(lambda *xs: fn(*xs), *shapes)
    plan = spmd.propagate(graph, MESH, {f"xs[{i}]": spec.layout for i, spec in enumerate(specs)})

    assert plan.fallbacks == []
    assert (None if plan.collectives else str(plan["output"])) == expected


def test_a_gradient_can_be_captured_too():
    def loss(table, weight, ids):
        return jax.nn.logsumexp(jax.nn.relu(table[ids] @ weight)[:, 1:], -1).mean()

    args = jnp.zeros((8, 4)), jnp.zeros((4, 6)), jnp.zeros(4, jnp.int32)
    graph = spmd.jax.capture(jax.grad(loss, (0, 1)), *args)
    plan = spmd.propagate(graph, MESH, {"ids": "[a]", "table": "[_, _]", "weight": "[_, _]"})

    assert plan.fallbacks == []
    assert [str(spec) for spec in plan.outputs] == ["f32[8, 4]{sum:a}", "f32[4, 6]{sum:a}"]
