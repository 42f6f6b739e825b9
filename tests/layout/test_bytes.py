"""A collective's bytes are those that its busiest rank sends."""

import math
import random

import pytest

import spmd
from spmd import _core
from spmd._runtime.shards import Extent
from support.layouts import MESHES, random_layout


@pytest.mark.parametrize(
    ("src", "dst", "kind", "elements"),
    [
        ("[1@tp, 64]", "[1, 64]", "all_gather", 3 * 64),
        ("[3, 64]{sum:tp}", "[3@tp, 64]", "reduce_scatter", 3 * 64),
        ("[1@tp, 64]", "[1, 64@tp]", "all_to_all", 48),
        ("[1, 64@tp]", "[1@tp, 64]", "all_to_all", 16),
        ("[8@tp, 64]", "[8, 64@tp]", "all_to_all", 96),
    ],
)
def test_empty_shards_make_nothing_cheaper(src, dst, kind, elements):
    mesh = spmd.make_mesh(tp=4)

    [step] = spmd.reshard_steps(mesh.spec(f"f32{src}"), mesh.spec(f"f32{dst}"))

    assert (step.kind, step.bytes) == (kind, 4 * elements)


def sent_by(rank, kind, group, before, after):
    """The elements, as the exchange on torch.distributed packs them."""
    held = Extent(before, rank)
    if kind == "all_to_all":
        others = (Extent(after, peer) for peer in group if peer != rank)
        return sum(math.prod(held.overlap_shape(block)) for block in others)
    if kind == "all_reduce":
        return math.ceil(2 * math.prod(held.shape) * (len(group) - 1) / len(group))
    if kind == "permute":
        return math.prod(held.shape)
    padded = before if kind == "all_gather" else after
    return (len(group) - 1) * max(math.prod(padded.local_shape(peer)) for peer in group)


@pytest.mark.parametrize("mesh", [*MESHES, spmd.make_mesh(a=3, b=4)], ids=str)
def test_bytes_are_the_most_that_any_rank_sends(mesh):
    rng = random.Random(0)
    for _ in range(300):
        whole = spmd.DistTensorSpec([rng.randint(1, 25) for _ in range(3)], dtype="u8")
        src, dst = (
            whole._placed(mesh, random_layout(rng, mesh, whole.shape, partial, strided=True))
            for partial in ("sum", None)
        )

        expected = [
            max(sent_by(r, kind, mesh._group(r, axes), before, after) for r in mesh.process_ids)
            for kind, axes, before, after in _core.steps(src, dst)
            if kind not in ("slice", "to_partial")
        ]

        assert [step.bytes for step in spmd.reshard_steps(src, dst)] == expected, (src, dst)
