"""Holds a sharded kernel to the all-reduces that its rule declares, and a plan therefore lists."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

import numpy as np

from spmd._core import Inference
from spmd._rules.compare import Fault
from spmd._runtime.arrays import Arrays, Shards
from spmd._runtime.execute import combine_statistic


def checked_all_reduce(xp: Arrays, op: Inference, index: int, parts: Shards) -> Shards:
    for rank, part in parts.items():
        name, elements, dtype, _ = op._statistic_buffers(rank)[index]
        start = f'on rank {rank}, for the all-reduce "{name}", the kernel yields'
        array = np.asarray(part) if xp.lib is np and np.isscalar(part) else part
        if not xp.is_array(array):
            raise Fault(f"{start} a value of type {type(part).__name__}, not an array.")
        spec = xp.spec_of(array)
        if elements not in (-1, math.prod(spec.shape)):
            raise Fault(
                f"{start} shape {spec.shape}, but the declared dims have size {elements} there. "
                "Plans would count the wrong bytes: declare the factors of what is yielded."
            )
        if dtype not in (None, spec._long_dtype):
            raise Fault(
                f"{start} {spec._long_dtype}, but the rule declares {dtype}. Plans would count "
                "the wrong bytes: convert what is yielded, or declare its dtype."
            )
    return combine_statistic(xp, op, index, parts)


def check_backward(
    op: Inference, reached: Mapping[int, Collection[int]], first_input_has_gradient: bool
) -> None:
    """`reached` holds, for each all-reduce, the ranks whose backward pass gets to it."""
    ranks = op._mesh.process_ids
    for index, collective in enumerate(op._statistics):
        name, _, _, has_gradient = op._statistic_buffers(ranks[0])[index]
        subject, issuers = f'the all-reduce "{name}"', sorted(reached.get(index, ()))
        if issuers and collective.op != "sum":
            raise Fault(
                f"a gradient reaches {subject}, and none passes through a {collective.op}. Detach "
                "what is yielded if its gradient cancels, and otherwise make the factor whole."
            )
        if 0 < len(issuers) < len(ranks):
            raise Fault(
                f"a gradient reaches {subject} on ranks {issuers} only, so backward would hang. "
                "Every rank must yield a part that depends on its input, and use the result, even "
                "if its shard is empty."
            )
        if issuers and not has_gradient:
            raise Fault(
                f"a gradient reaches {subject}, which is declared constant, so plans leave it out "
                "of backward. Detach what is yielded, or declare it with sig.all_reduce."
            )
        if issuers and not first_input_has_gradient:
            raise Fault(
                f"a gradient reaches {subject}, but plans list it in backward only if the op's "
                "first input takes a gradient. Put the input that it depends on first."
            )
        if not issuers and has_gradient and first_input_has_gradient:
            raise Fault(
                f"no gradient reaches {subject}, which plans list in backward too. Do not detach "
                "it, or declare it with sig.all_reduce_constant if it depends on no gradient."
            )
