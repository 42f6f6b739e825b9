"""Small Flax models, each as a loss of (params, batch)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax


class Block(nn.Module):
    heads: int
    dtype: jnp.dtype

    @nn.compact
    def __call__(self, x, mask):
        attention = nn.MultiHeadDotProductAttention(self.heads, dtype=self.dtype, name="attention")
        x = x + attention(nn.LayerNorm(dtype=self.dtype)(x), mask=mask)
        hidden = nn.Dense(4 * x.shape[-1], dtype=self.dtype, name="up")(
            nn.RMSNorm(dtype=self.dtype)(x)
        )
        return x + nn.Dense(x.shape[-1], dtype=self.dtype, name="down")(nn.gelu(hidden)), None


class Transformer(nn.Module):
    vocabulary: int = 64
    width: int = 32
    heads: int = 4
    layers: int = 3
    remat: bool = False
    dtype: jnp.dtype = jnp.float32

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(self.vocabulary, self.width, dtype=self.dtype, name="embed")(tokens)
        layers = nn.scan(
            nn.remat(Block) if self.remat else Block,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=nn.broadcast,
            length=self.layers,
        )
        x, _ = layers(self.heads, self.dtype, name="layers")(x, nn.make_causal_mask(tokens))
        return nn.Dense(self.vocabulary, dtype=self.dtype, name="head")(nn.LayerNorm()(x))


def language_model(batch=8, sequence=16, **sizes):
    """The loss, and the shapes of its arguments."""
    model = Transformer(**sizes)
    tokens = jax.ShapeDtypeStruct((batch, sequence), jnp.int32)

    def loss(params, batch):
        logits = model.apply({"params": params}, batch["tokens"]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()

    params = jax.eval_shape(model.init, jax.random.key(0), tokens)["params"]
    return loss, params, {"tokens": tokens, "labels": tokens}
