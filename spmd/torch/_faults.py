"""Where a module does something that its graph cannot do, and what to tell its author."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

import spmd
from spmd._core import ShardingError

_FRAMEWORKS = tuple(
    os.path.dirname(str(package.__file__)) + os.sep for package in (torch, np, spmd)
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


class Fault(NamedTuple):
    line: str  # Such as "model.py:12".
    cause: str
    remedy: str
    is_in_backward: bool = False  # It does no harm to a call that takes no gradients.

    def __str__(self) -> str:
        return f"{self.line}: {self.cause}. {self.remedy}."


def refuse(faults: Iterable[Fault], trains: bool) -> None:
    if found := [str(fault) for fault in faults if trains or not fault.is_in_backward]:
        raise ShardingError("the plan would not do what PyTorch does.\n  " + "\n  ".join(found))


def refusal(cause: str, remedy: str, line: str | None = None) -> ShardingError:
    """The error for one fault, by default at the line of model code that is running."""
    return ShardingError(str(Fault(line or calling_line(), cause, remedy)))


def is_installed(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path


@functools.cache
def is_model_code(path: str) -> bool:
    """Whether a file may be part of a model, as opposed to Python, PyTorch, NumPy or spmd."""
    is_standard = path.startswith(_STANDARD_LIBRARY) and not is_installed(path)
    is_generated = path.startswith(("<frozen", "<eval_with_key"))
    is_hub_wrapper = "/kernels/layer/" in path
    return not (is_standard or is_generated or is_hub_wrapper or path.startswith(_FRAMEWORKS))


def format_line(path: str, number: int | str | None) -> str:
    return f"{os.path.basename(path)}:{number}"


def frames() -> Iterator[FrameType]:
    """The stack, from the caller outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def calling_line() -> str:
    """The innermost line of model code that is running."""
    stack = list(frames())
    frame = next((f for f in stack if is_model_code(f.f_code.co_filename)), stack[-1])
    return format_line(frame.f_code.co_filename, frame.f_lineno)


def defining_line(function: Any) -> str:
    """Where a function, or anything else that can be called, begins."""
    for candidate in (
        function,
        *(getattr(function, n, None) for n in ("func", "hook", "__call__")),
    ):
        code = getattr(inspect.unwrap(candidate or function), "__code__", None)
        if code is not None and is_model_code(code.co_filename):
            return format_line(code.co_filename, code.co_firstlineno)
    return calling_line()
