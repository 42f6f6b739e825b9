"""Paddle's specs as ours, and our attrs as Paddle's."""

from __future__ import annotations

import importlib
import re
from typing import Any

import numpy as np

from spmd._core import DistTensorSpec, ProcessMesh, ShardingError, TensorDistAttr

_paddle = importlib.import_module("paddle.base.core")
_MOST_REMEMBERED = 4096

# Paddle's spec shows nested cuts, pending reductions and strides only in its text.
_TEXT = re.compile(
    r".*, dim_mappings: \[(?P<dims>[\[\]\d, ]*)\], batch_dim: "
    r".*, partial: \[(?P<partial>[^\]]*)\], split_factor: (?P<strides>[^{}]*)\}\}",
    re.DOTALL,
)
_specs: dict[str, DistTensorSpec] = {}


def _read(theirs: Any, text: str) -> DistTensorSpec:
    fields = _TEXT.fullmatch(text)
    if fields is None:
        raise ShardingError(f"cannot read Paddle's spec {text}; use Paddle 3.3, or spmd's specs.")
    if set(re.findall(r"split factor: (\d+)", fields["strides"])) - {"1"}:
        raise ShardingError(
            f"Paddle's spec of shape {theirs.shape} has a split factor "
            f"({fields['strides'].rstrip('.')}), but only plain cuts can be read. Reshard it first."
        )
    attr = TensorDistAttr()
    mesh = theirs.process_mesh()
    if mesh is not None and mesh.shape:
        attr.process_mesh = ProcessMesh(np.reshape(mesh.process_ids, mesh.shape))
    dims = re.findall(r"\[([\d, ]*)\]", fields["dims"])
    attr.multi_dims_mapping = [[int(axis) for axis in re.findall(r"\d+", dim)] for dim in dims]
    # No answer can carry another reduction, so one that is left out here is asked to be reduced.
    sums = re.findall(r"dims:(\d+), SUM", fields["partial"])
    attr._set_partial_dims([int(axis) for axis in sums])
    return DistTensorSpec(theirs.shape, attr)


def is_spec(value: Any) -> bool:
    return isinstance(value, _paddle.DistTensorSpec)


def our_spec(theirs: Any) -> DistTensorSpec:
    """It is shared between calls, and must not be changed."""
    text = str(theirs)
    spec = _specs.get(text)
    if spec is None:
        if len(_specs) >= _MOST_REMEMBERED:
            _specs.clear()
        spec = _specs[text] = _read(theirs, text)
    return spec


def our_attr_value(value: Any) -> Any:
    """An argument that is no tensor. Paddle's dtypes go by their names."""
    is_dtype = isinstance(value, (_paddle.DataType, _paddle.VarDesc.VarType))
    return str(value).rpartition(".")[2].lower() if is_dtype else value


def their_attr(attr: TensorDistAttr, mesh: Any, whole: set[int]) -> Any:
    """`attr` on Paddle's `mesh`, but replicated along the mesh dims in `whole`."""
    theirs = _paddle.TensorDistAttr()
    theirs.process_mesh = mesh
    dims = attr.multi_dims_mapping
    theirs.multi_dims_mapping = (
        [[axis for axis in axes if axis not in whole] for axes in dims] if whole else dims
    )
    if partial := attr.partial.keys() - whole:
        theirs._set_partial_dims(list(partial))
    return theirs
