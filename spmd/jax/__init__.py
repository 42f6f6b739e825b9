"""JAX: capture a function as a graph, and run it with a plan's shardings.

`_importer` turns a jaxpr into nodes, and notes which nodes each equation became. To run a plan,
the function is captured again, `_constraints` reads the plan's layouts for each equation, and
`_evaluate` binds the function's own equations between sharding constraints. So the mapping of
primitives to rules decides only layouts and costs, and never a value.
"""

try:
    import jax  # noqa: F401
except ImportError as error:
    raise ImportError("spmd.jax needs JAX. Install it with: pip install jax") from error

from spmd.jax._capture import capture
from spmd.jax._parallelize import parallelize, shardings
from spmd.jax._sharding import to_sharding

__all__ = ["capture", "parallelize", "shardings", "to_sharding"]
