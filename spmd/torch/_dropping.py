"""Frees gathered parameters after forward, although autograd has saved them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch


def _address(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())


class Dropping:
    """Takes the memory from under such a tensor once no slot holds it, and later gives it back."""

    def __init__(self, roots: Mapping[int, int]) -> None:
        self._roots = roots  # For each slot that holds one, or a view of one: its own slot.
        self._holders: dict[int, set[int]] = defaultdict(set)
        self._whole: dict[int, torch.Tensor] = {}
        self._emptied: dict[int, tuple[torch.Tensor, int]] = {}  # With their bytes.

    def track(
        self, reads: Sequence[int], writes: Sequence[int], slots: Mapping[int, torch.Tensor]
    ) -> None:
        """Follows an instruction. A tensor stays if it is shared in a way that the plan lacks."""
        sources = [self._roots[slot] for slot in reads if slot in self._roots]
        for slot in writes:
            tensor, root = slots[slot], self._roots.get(slot)
            if root == slot and tensor.nbytes == tensor.untyped_storage().nbytes():
                self._whole[slot] = tensor
            if root is not None:
                self._holders[root].add(slot)
            for source in sources:
                whole = self._whole.get(source)
                if whole is not None and source != root and _address(tensor) == _address(whole):
                    del self._whole[source]

    def release(self, slot: int) -> None:
        if (root := self._roots.get(slot)) is None:
            return
        self._holders[root].remove(slot)
        if not self._holders[root] and root in self._whole:
            tensor = self._whole.pop(root)
            self._emptied[root] = tensor, tensor.untyped_storage().nbytes()
            tensor.untyped_storage().resize_(0)

    def refill(self, slot: int, values: torch.Tensor) -> None:
        if slot in self._emptied:
            tensor, size = self._emptied.pop(slot)
            tensor.untyped_storage().resize_(size)
            tensor.data.copy_(values)  # Through `.data`, autograd sees no change.
