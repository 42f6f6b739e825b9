"""Finds the ops that run inside `torch.utils.checkpoint`, which a plan then recomputes."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

from torch.fx import Node
from torch.utils.checkpoint import _checkpoint_hook

from spmd.torch._capture.marks import CHECKPOINT
from spmd.torch._capture.tape import Tape


class Checkpoints:
    def __init__(self, tape: Tape) -> None:
        self._tape, self._count = tape, 0

    @contextlib.contextmanager
    def region(self) -> Iterator[None]:
        """Marks the block's nodes. One that is inside another region is part of that region."""
        tape, start, was_inside = self._tape, self._tape.last_node(), self._tape.is_in_checkpoint
        tape.is_in_checkpoint = True
        try:
            yield
        finally:
            tape.is_in_checkpoint = was_inside
        self._count += 1
        for node in tape.nodes_after(start):
            node.meta[CHECKPOINT] = self._count

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Every checkpoint that is not reentrant enters these hooks, unless gradients are off."""
        thread, base = threading.get_ident(), _checkpoint_hook.__base__
        regions: list[contextlib.AbstractContextManager[None]] = []

        def enter(hooks: Any) -> None:
            base.__enter__(hooks)
            if threading.get_ident() == thread:
                regions.append(self.region())
                regions[-1].__enter__()

        def leave(hooks: Any, *error: Any) -> None:
            if threading.get_ident() == thread:
                regions.pop().__exit__(None, None, None)
            base.__exit__(hooks, *error)

        with mock.patch.multiple(_checkpoint_hook, __enter__=enter, __exit__=leave):
            yield


def split_at_checkpoints(nodes: Sequence[Node]) -> Iterator[tuple[bool, Sequence[Node]]]:
    """Consecutive runs of the nodes, each with whether it is a checkpoint's.

    A checkpoint reaches from its first node to its last, as not all between them are marked.
    """
    last = {node.meta.get(CHECKPOINT): index for index, node in enumerate(nodes)}
    start = 0
    while start < len(nodes):
        number = nodes[start].meta.get(CHECKPOINT)
        end = 1 + (start if number is None else last[number])
        yield number is not None, nodes[start:end]
        start = end
