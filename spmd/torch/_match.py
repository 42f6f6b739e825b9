from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from spmd._core import DistTensorSpec, ShardingError, Value


def match_tensors(
    caller: str, kind: str, planned: Mapping[str, Value], given: Mapping[str, Any]
) -> dict[int, Any]:
    """The given tensors by value id, if they are the ones that the plan was made for."""
    for name in sorted(planned.keys() ^ given.keys()):
        problem = "is missing" if name in planned else "is not in the plan"
        raise ShardingError(f'{caller}: the {kind} "{name}" {problem}.')
    tensors: dict[int, Any] = {}
    for name, value in planned.items():
        spec = DistTensorSpec(list(given[name].shape), dtype=given[name].dtype)
        if spec != value.spec:
            raise ShardingError(
                f'{caller}: the {kind} "{name}" is {spec}, but the plan was made for {value.spec}.'
            )
        if tensors.setdefault(value.id, given[name]) is not given[name]:
            raise ShardingError(f'{caller}: "{name}" is tied in the plan, but not in the module.')
    return tensors
