"""Every strategy of matmul, embedding and cross-entropy, on seeded random calls."""

import numpy as np
import pytest

import spmd
from spmd.ops import _kernels as kernels

MESHES = [spmd.make_mesh(a=4), spmd.make_mesh(a=2, b=3), spmd.make_mesh(a=2, b=2, c=2)]
SIZES = [1, 2, 3, 5, 8]  # Even, uneven and empty shards on each mesh.

pytestmark = pytest.mark.parametrize(
    ("seed", "mesh"), [(s, MESHES[s % 3]) for s in range(15)], ids=str
)


def sizes(rng, most):
    return rng.choice(SIZES, rng.integers(most + 1)).tolist()


def check(op, kernel, mesh, *example, **attrs):
    assert (
        spmd.check_rule(op, kernel, *example, mesh=mesh, find_missed=False, **attrs).strategies > 1
    )


def test_matmul(seed, mesh):
    rng = np.random.default_rng(seed)
    (m, k, n), batch = rng.choice(SIZES, 3), sizes(rng, 4 - mesh.ndim)
    trans_x, trans_y = (bool(flag) for flag in rng.integers(2, size=2))

    def operand(shape, transposed):
        if rng.random() < 0.2:
            return rng.normal(size=k)
        own = [size if rng.random() < 0.7 else 1 for size in batch][rng.integers(2) :]
        return rng.normal(size=[*own, *(shape[::-1] if transposed else shape)])

    x, y = operand([m, k], trans_x), operand([k, n], trans_y)
    check(["matmul", "matmul_v2"][seed % 2], kernels.matmul, mesh, x, y, trans_x, trans_y)


def test_embedding(seed, mesh):
    rng = np.random.default_rng(seed)
    table = rng.normal(size=rng.choice(SIZES, 2))
    ids, padding = rng.integers(len(table), size=sizes(rng, 2)), int(rng.integers(-1, len(table)))

    def lookup(ids, table, padding_idx, sparse):
        return table[ids] * (ids != padding_idx)[..., None]

    check(["embedding", "lookup_table_v2"][seed % 2], lookup, mesh, ids, table, padding, seed < 5)


def test_c_embedding(seed, mesh):
    rng = np.random.default_rng(seed)
    table, ids = rng.normal(size=rng.choice(SIZES, 2)), rng.integers(12, size=sizes(rng, 2))

    def lookup(table, ids, start_index):
        return (ids[..., None] == start_index + np.arange(len(table))) @ table

    check("c_embedding", lookup, mesh, table, ids, int(rng.integers(4)))


@pytest.mark.parametrize("soft_label", [False, True])
def test_cross_entropy(seed, mesh, soft_label):
    rng = np.random.default_rng(seed)
    shape = [*sizes(rng, 2), int(rng.choice(SIZES))]
    axis, use_softmax = int(rng.integers(-len(shape), len(shape))), seed % 4 != 0
    x = 500 + 3 * rng.normal(size=shape) if use_softmax else rng.uniform(0.1, 1, shape)
    label = rng.random(shape)
    if not soft_label:
        label = rng.integers(-1, shape[axis], size=x.sum(axis, keepdims=True).shape)
    attrs = {"soft_label": soft_label, "use_softmax": use_softmax, "ignore_index": -1, "axis": axis}

    check("cross_entropy_with_softmax", kernels.cross_entropy_with_softmax, mesh, x, label, **attrs)


def test_c_softmax_with_cross_entropy(seed, mesh):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rng.choice(SIZES, 2))
    label = rng.integers(x.shape[1], size=(len(x), 1))

    def loss(x, label, ignore_index):
        p = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
        return p, -np.log(np.take_along_axis(p, label, -1)) * (label != ignore_index)

    check("c_softmax_with_cross_entropy", loss, mesh, x, label, 0)
