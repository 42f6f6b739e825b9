import random

import numpy as np
import pytest

import spmd
from support import graphs
from support.layouts import MESHES, random_layout, random_pins

FREE_LINKS = spmd.Cluster.load("cpu").replace(intra_node_latency=0, intra_node_bandwidth=1e13)


@pytest.mark.parametrize("seed", range(120))
def test_random_graphs_under_random_pins_give_the_unsharded_result(seed, tmp_path):
    rng = random.Random(seed)
    (graph, arrays, expected), mesh = graphs.random_graph(rng), rng.choice(MESHES)
    pins, node, training = (
        random_pins(rng, graph, mesh, 0.3),
        rng.choice(graph.nodes).name,
        seed % 2,
    )
    pins[node] = random_layout(
        rng, mesh, spmd.propagate(graph, mesh)[node].shape, "sum", strided=True
    )

    propagated = spmd.propagate(graph, mesh, pins, training, cluster=FREE_LINKS)
    optimized = spmd.optimize(graph, mesh, FREE_LINKS, training=training, pins=pins)
    optimized.save(tmp_path / "plan.json")

    loaded = spmd.load_plan(tmp_path / "plan.json")
    assert loaded == optimized and loaded.collectives == optimized.collectives
    for plan in (propagated, loaded):
        assert all(plan[name].layout == mesh._layout(layout) for name, layout in pins.items())
        np.testing.assert_allclose(graphs.run(plan, arrays, graph)["output"], expected, atol=1e-6)
