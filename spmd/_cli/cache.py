"""Captured graphs, kept on disk because capture takes far longer than planning."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

from spmd._core import ShardingError, make_mesh
from spmd._graph import Graph
from spmd._plan.plan import load_plan
from spmd._plan.propagate import propagate
from spmd._plan.writer import VERSION


def cached(key: list[Any], packages: list[str], capture: Callable[[], Graph]) -> Graph:
    """A graph is stored as its plan for one device. A cache that cannot be used is passed over."""
    key = [*key, VERSION, *map(metadata.version, ("spmd", *packages))]
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("SPMD_CACHE") or Path(home, "spmd"))
    path = folder / f"{digest[:32]}.json"
    with contextlib.suppress(ShardingError):
        return load_plan(path).graph
    graph = capture()
    with contextlib.suppress(OSError, ShardingError):
        folder.mkdir(parents=True, exist_ok=True)
        propagate(graph, make_mesh(one=1), {}).save(path)
    return graph
