"""The way that an op finds its mode."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

import numpy as np

from spmd._runtime.call import Call, as_list


class Mode:
    """A way to run ops: a trace, or a tensor that is among an op's arguments."""

    def _apply(self, op: str, call: Call) -> list[Any]:
        raise NotImplementedError


TRACE: ContextVar[Any] = ContextVar("trace", default=None)


def apply(op: str, call: Call) -> list[Any]:
    """Runs an op in the trace under way, or on its DistTensors, or else on plain arrays."""
    for mode in (TRACE.get(), *call.leaves()):
        if isinstance(mode, Mode):
            return mode._apply(op, call)
    return [np.asarray(result) for result in as_list(call.run())]
