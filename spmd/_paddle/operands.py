"""The ops whose rule in Paddle lists other operands than the op itself has."""

from __future__ import annotations

from typing import Any

from spmd._core import DistTensorSpec, TensorDistAttr

# The rank of the scratch space that Paddle lists as a last output.
_SCRATCH_RANKS = {"batch_norm": 1, "fused_gemm_epilogue": 0, "linear_v2": 0}


def our_arguments(op: str, method: str, args: list[Any]) -> list[Any]:
    """Paddle's reverse rules skip `pow`'s exponent, a dropout's seed and `dropout`'s mask."""
    if method != "infer_backward" or not all(isinstance(arg, DistTensorSpec) for arg in args):
        return args
    match op, args:
        case "pow", [x, out]:
            return [[x], [out]]
        case "dropout", [x, out]:
            return [[x], [out, out]]
        case "fused_dropout_add", [x, y, out, seed_offset]:
            return [[x, y], [out, seed_offset]]
    return args


def their_outputs(op: str, outputs: list[Any]) -> list[Any]:
    if op == "dropout":
        return outputs[:1]
    if op not in _SCRATCH_RANKS:
        return outputs
    scratch = TensorDistAttr()
    scratch.dims_mapping = [-1] * _SCRATCH_RANKS[op]
    return [*outputs, scratch]
