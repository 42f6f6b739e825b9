from __future__ import annotations

from typing import Any

from spmd import ops
from spmd.models import _kernels

_IGNORED = -100


def next_token_loss(logits: Any, labels: Any) -> Any:
    """Each position predicts the next label, and the last one has none. It is taken in f32."""
    padded = ops.call("aten.constant_pad_nd", labels, [0, 1], _IGNORED, kernel=_kernels.pad_end)
    wide = ops.cast(logits, "f32") if str(logits.dtype).endswith("16") else logits
    return ops.cross_entropy(wide.transpose(0, 2, 1), padded[:, 1:], ignore_index=_IGNORED)
