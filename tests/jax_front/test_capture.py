import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest

import spmd

MESH = spmd.make_mesh(dp=2)


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


class State(NamedTuple):
    step: int
    params: dict


def test_leaves_are_named_by_path_and_only_parameters_train():
    def fn(state, key, batch, *, scale):
        y = batch["x"] @ state.params["a b"][0] * scale
        return {"loss": y.sum(), "rest": (state.step + 1, batch["x"] * 2)}

    state = State(0, {"a b": [f32(4, 2)]})
    graph = spmd.jax.capture(
        fn, state, jax.random.PRNGKey(0), {"x": f32(6, 4)}, scale=2.0, parameters="state.params"
    )

    assert graph.parameters == ["state.params['a b'][0]"]
    assert graph.inputs == ["state.step", "key", "batch.x", "scale"]
    assert graph.outputs == ["loss", "rest[0]", "rest[1]"]
    assert (graph.differentiable_outputs, graph.dims) == (["loss"], {"batch": 6})


def test_a_scans_iterations_are_layers_and_a_checkpoint_is_recomputed():
    def fn(params, x, policy=None):
        @functools.partial(jax.checkpoint, policy=policy)
        def block(x, w):
            with jax.named_scope("blocks"):
                return jnp.tanh(x @ w), None

        return jax.lax.scan(block, x, params, reverse=True)[0].sum()

    def recomputed(fn):
        graph = spmd.jax.capture(fn, f32(2, 4, 4), f32(6, 4))
        assert graph.nodes[1].name == "blocks.1.dot_general"
        assert graph.nodes[1].line.startswith("test_capture.py:")
        return spmd.propagate(graph, MESH, {"x": "[dp, _]"}, training=True).recomputed

    assert recomputed(fn) == ["blocks.1", "blocks.0"]
    assert recomputed(functools.partial(fn, policy=jax.checkpoint_policies.dots_saveable)) == []


def test_numbered_siblings_are_layers():
    def fn(x):
        for name in ("Embed_0", "Block_0", "Block_1"):
            x = jax.named_call(jnp.sin, name=name)(x)
        return x

    graph = spmd.jax.capture(fn, f32(4))

    assert [node.scope for node in graph.nodes] == ["Embed_0", "Block.0", "Block.1"]


def test_gradients_stop_and_pass_where_jax_has_them():
    @jax.custom_vjp
    def quantized(x):
        return x.astype(jnp.int8).astype(x.dtype)

    quantized.defvjp(lambda x: (quantized(x), None), lambda _, gradient: (gradient,))

    def fn(x):
        return {"stopped": jax.lax.stop_gradient(x) * 2, "straight": quantized(x)}

    assert spmd.jax.capture(fn, f32(4)).differentiable_outputs == ["straight"]


def test_what_has_no_rule_is_a_fallback_unless_it_is_unused():
    def fn(x):
        jnp.linalg.cholesky(x)
        x = jax.lax.while_loop(lambda x: x.sum() < 9, lambda x: x + 1, x)
        return jax.lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x)

    plan = spmd.propagate(spmd.jax.capture(fn, f32(4, 4)), MESH, {"x": "[dp, _]"})

    assert plan.fallbacks == ["while", "cond"]


@pytest.mark.parametrize(
    ("fn", "arg", "keywords", "error", "message"),
    [
        (lambda params: params, f32(2), {"parameters": "param"}, ValueError, 'mean "params"'),
        (lambda x: x, f32(2), {"parameters": 0}, TypeError, "parameters must be a path"),
        (lambda mode: 1.0, {"a": "train"}, {}, TypeError, '"mode.a" must be an array.*partial'),
        (lambda train: 1.0 if train else 0.0, True, {}, ValueError, "functools.partial"),
        (lambda x: None, f32(2), {}, ValueError, "must return arrays"),
        (lambda x: x.astype(jnp.int4), f32(2), {}, ValueError, "convert_element_type.*int4"),
        (lambda x: jax.new_ref(x)[...], f32(2), {}, ValueError, "holds only arrays"),
    ],
)
def test_mistakes_are_named(fn, arg, keywords, error, message):
    with pytest.raises(error, match=message):
        spmd.jax.capture(fn, arg, **keywords)


def test_an_older_jax_is_told_to_upgrade(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 4, 30))

    with pytest.raises(ImportError, match=r"capture needs JAX 0\.10"):
        spmd.jax.capture(jnp.sin, f32(2))
