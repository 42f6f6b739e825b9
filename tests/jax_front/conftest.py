import importlib.util

import pytest

import spmd

if not all(map(importlib.util.find_spec, ("jax", "flax"))):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def devices():
    """JAX settles its devices when it first needs one."""
    from support.jax_devices import host_mesh

    host_mesh(spmd.make_mesh(all=8))
