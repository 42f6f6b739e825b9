"""Sharded kernels for attention."""

from __future__ import annotations

import numpy as np

from spmd._core import LocalFactors
from spmd._runtime.arrays import Array
from spmd._runtime.call import Local
from spmd._runtime.kernels.registry import sharded_kernel


@sharded_kernel
def causal_attention(local: Local, *, queries: LocalFactors) -> Array:
    """A rank's queries start partway down the causal mask."""
    positions = np.arange(queries.size) + queries.offset
    sees = local.xp.convert(positions[:, None] >= np.arange(local.input("key").shape[-2]), "bool")
    given = local.input("attn_mask")
    if given is None:
        return local.placed(is_causal=False, attn_mask=sees).run()
    is_bool = local.xp.spec_of(given).dtype == "bool"
    mask = given & sees if is_bool else local.xp.lib.where(sees, given, -np.inf)
    return local.placed([*local.inputs[:-1], mask], is_causal=False).run()
