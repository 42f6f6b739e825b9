"""Seeded random meshes and layouts."""

import spmd
from spmd._graph import core_of

MESHES = [
    spmd.make_mesh(a=4),
    spmd.make_mesh(a=2, b=3),
    spmd.make_mesh(a=2, b=2),
    spmd.make_mesh(a=2, b=1, c=3),
    spmd.make_mesh(a=2, b=2, c=2),
]


def random_layout(rng, mesh, shape, partial=None, strided=False):
    """Each axis replicates, cuts a dim or, if a reduction is named, may be partial."""
    dims, pending = [[] for _ in shape], []
    pieces = [1] * len(shape)
    axes = list(zip(mesh.dim_names, mesh.shape, strict=True))
    for axis, size in rng.sample(axes, len(axes)):
        role = rng.randrange(-1 - bool(partial), len(shape))
        if role == -2:
            pending.append(axis)
        elif role >= 0:
            dims[role].append(axis)
            pieces[role] *= size
    for dim, cuts in enumerate(dims):
        blocks = rng.choice([1, 1, 2, 3])
        if strided and cuts and shape[dim] % (pieces[dim] * blocks) == 0:
            cuts.insert(rng.randrange(len(cuts)), str(blocks))
    text = ", ".join(f"({','.join(cuts)})" if cuts else "_" for cuts in dims)
    return f"[{text}]" + (f"{{{partial}:{','.join(pending)}}}" if pending else "")


def random_pins(rng, graph, mesh, share=0.5):
    """Layouts for that share of a graph's inputs and parameters."""
    open_plan = spmd.propagate(graph, mesh, {})
    values = core_of(graph).inputs() | core_of(graph).parameters()
    names = {value.id: name for name, value in values.items()}.values()  # One for a tied weight.
    return {
        name: random_layout(rng, mesh, open_plan[name].shape, strided=True)
        for name in names
        if rng.random() < share
    }


def total_bytes(collectives):
    return sum(collective.bytes for collective in collectives)


def kinds(collectives):
    return [collective.kind for collective in collectives]
