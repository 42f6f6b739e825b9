from __future__ import annotations

import warnings
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from spmd._core import DistTensorSpec, ShardingError
from spmd.torch._exchange import Groups, follow, route
from spmd.torch._placements import in_mesh_order, to_placements


class Wrapper:
    """Makes DTensors from local tensors of one spec, resharded if DTensor lacks its layout."""

    def __init__(self, name: str, spec: DistTensorSpec, groups: Groups) -> None:
        self.spec, self._device_mesh, shown = spec, groups.device_mesh, spec
        try:
            to_placements(spec)
        except ShardingError as error:
            shown = in_mesh_order(spec)
            warnings.warn(
                f'"{name}" is kept as {shown}, at the cost of collectives that the plan does not '
                f"list. {error}",
                stacklevel=2,
            )
        self._steps, self._placements = route(groups, spec, shown), to_placements(shown)
        self._shape = torch.Size(spec.shape)
        self._stride = torch.empty(self._shape, device="meta").stride()

    def holds(self, tensor: Any) -> bool:
        """Whether a DTensor's local tensor is in this wrapper's spec."""
        return not self._steps and tensor.placements == self._placements

    def __call__(self, local: torch.Tensor) -> Any:
        local = follow(self._steps, local).contiguous()
        return DTensor.from_local(
            local, self._device_mesh, self._placements, shape=self._shape, stride=self._stride
        )
