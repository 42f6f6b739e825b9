"""Lets export trace a CTC loss, whose kernel makes a table of a shape that depends on the data.

An op that hides the table stands in while the module is traced. The graph has ATen's op again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

_REDUCTIONS = ("none", "mean", "sum")  # In the order of ATen's numbers.
_ATEN = torch.ops.aten.ctc_loss
_SPELLINGS = (F.ctc_loss, torch.ctc_loss, _ATEN, _ATEN.Tensor, _ATEN.IntList)


@torch.library.custom_op("spmd::ctc_loss", mutates_args=())  # type: ignore[untyped-decorator]
def _ctc_loss(
    log_probs: torch.Tensor,
    targets: torch.Tensor,
    input_lengths: torch.Tensor,
    target_lengths: torch.Tensor,
    blank: int,
    reduction: int,
    zero_infinity: bool,
) -> torch.Tensor:
    lengths = input_lengths, target_lengths
    return torch.ctc_loss(log_probs, targets, *lengths, blank, reduction, zero_infinity)


def _result(log_probs: torch.Tensor, *arguments: Any) -> torch.Tensor:
    *_, reduction, _ = arguments
    return log_probs.new_empty([] if reduction else log_probs.shape[1:-1])


_ctc_loss.register_fake(_result)
_ctc_loss.register_autograd(lambda *_: None)  # Only fake tensors meet it, and in forward.
CTC_LOSS = torch.ops.spmd.ctc_loss.default


def _stand_in(
    log_probs: torch.Tensor,
    targets: torch.Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int | str = "mean",
    zero_infinity: bool = False,
) -> Any:
    if reduction in _REDUCTIONS:
        reduction = _REDUCTIONS.index(str(reduction))
    if reduction not in range(len(_REDUCTIONS)):
        raise ValueError(f"ctc_loss: reduction is one of {_REDUCTIONS}, got {reduction!r}")
    lengths = [
        each if isinstance(each, torch.Tensor) else torch.tensor(each, device="cpu")
        for each in (input_lengths, target_lengths)
    ]
    return CTC_LOSS(log_probs, targets, *lengths, blank, reduction, zero_infinity)


def traceable(function: Callable[..., Any]) -> Callable[..., Any]:
    """The stand-in, if the function is a spelling of the CTC loss, and else the function."""
    return _stand_in if function in _SPELLINGS else function
