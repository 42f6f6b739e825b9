"""Seeded random PyTorch modules, in numbered blocks that a plan can recompute."""

import random

import torch
from torch.nn import functional


class Block(torch.nn.Module):
    def __init__(self, seed, width):
        super().__init__()
        self.seed = seed
        self.first, self.second = torch.nn.Linear(width, width), torch.nn.Linear(width, 2 * width)
        self.norm = torch.nn.LayerNorm(width)
        self.scale = torch.nn.Parameter(torch.randn(width))
        self.table = torch.nn.Parameter(torch.randn(7, width))

    def _step(self, rng, x, other, ids):
        axis = rng.randrange(3)
        choices = [
            lambda: x + other,
            lambda: x * other.tanh(),
            lambda: x * other.detach().tanh(),
            lambda: x * self.scale,
            lambda: x + self.table[ids],
            lambda: x + functional.embedding(ids, self.table),
            lambda: self.first(x),
            lambda: x @ self.first.weight,
            lambda: x @ self.table.T @ self.table / 8,
            lambda: functional.glu(self.second(x)),
            lambda: torch.mul(*self.second(x).tanh().chunk(2, -1)),
            lambda: self.first(x.flatten(0, 1)).view(x.shape),
            lambda: self.norm(x),
            lambda: functional.rms_norm(x, x.shape[-1:], self.scale, 0.1),
            lambda: x.softmax(axis),
            lambda: x - x.logsumexp(axis, keepdim=True),
            lambda: x - x.mean(axis, keepdim=True) * 0.5,
            lambda: x * (x.var(axis, keepdim=True) + 1).rsqrt(),
            lambda: x + other.sum(axis, keepdim=True) / 4,
            lambda: x.cumsum(axis) / 2,
            lambda: torch.where(other > 0.1, x, other),
            lambda: torch.cat([x, other], axis).narrow(axis, 1, x.shape[axis]),
            lambda: x.transpose(0, 2).reshape(x.shape),
            lambda: functional.scaled_dot_product_attention(x, other, x, is_causal=axis > 0),
        ]
        return rng.choice(choices)()

    def forward(self, x, ids):
        rng, tensors = random.Random(self.seed), [x]
        for _ in range(rng.randint(2, 5)):
            tensors.append(self._step(rng, tensors[-1], rng.choice(tensors), ids))
        return tensors[-1]


class Network(torch.nn.Module):
    def __init__(self, rng, width):
        super().__init__()
        self.embed = torch.nn.Embedding(7, width)
        blocks = [Block(rng.random(), width) for _ in range(rng.randint(1, 3))]
        self.layers = torch.nn.ModuleList(blocks)
        self.head = torch.nn.Linear(width, 7, bias=False)
        if rng.random() < 0.5:
            self.head.weight = self.embed.weight

    def forward(self, ids, labels):
        x = self.embed(ids)
        for block in self.layers:
            x = block(x, ids)
        return functional.cross_entropy(self.head(x).transpose(1, 2), labels, ignore_index=0)


def build(rng):
    """A module in f64, and its inputs."""
    torch.manual_seed(rng.randrange(1000))
    shape = rng.choice([3, 4, 8]), rng.choice([2, 5, 8])
    inputs = {"ids": torch.randint(7, shape), "labels": torch.randint(7, shape)}
    inputs["labels"][0, 0] = 1
    return Network(rng, rng.choice([4, 6, 8])).double(), inputs
