"""Gathers and scatters.

XLA's dimension numbers sort the operand's dims into three groups: those that it shares with the
indices (batch), those that are indexed (rows), and those that are taken whole (window). Both ops
are brought to the form

    table [*batch, rows, *window]    indices [*batch, *picks]    entries [*batch, *picks, *window]

in which the rows are one dim.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from spmd._core import Value
from spmd.jax._emitter import Emitter, Translation


@dataclass
class _Lookup:
    operand_order: list[int]  # The operand's dims: batch, rows, window.
    index_order: list[int]  # The indices' dims but the last: batch, picks.
    batch: list[int]  # The sizes of each group.
    rows: list[int]
    window: list[int]
    picks: list[int]

    def table(self, emit: Emitter, x: Value) -> Value:
        ordered = emit.transpose(x, self.operand_order)
        return emit.reshape(ordered, [*self.batch, math.prod(self.rows), *self.window])

    def indices(self, emit: Emitter, indices: Value) -> Value:
        """One coordinate stands for the row's number, which lies as each of them does."""
        first = emit.step("aten.select", indices, indices.spec.ndim - 1, 0)
        return emit.transpose(first, self.index_order)

    def spread_indices(self, emit: Emitter, indices: Value) -> Value:
        """An index for each element of the entries, with the picks as one dim."""
        leading = [*self.batch, math.prod(self.picks)]
        column = emit.reshape(self.indices(emit, indices), leading + [1] * len(self.window))
        return emit.expand(column, leading + self.window)

    def entry_order(self, window_dims: Sequence[int]) -> list[int]:
        """The dims of the result or the updates: those of the indices, and then the window's."""
        rank = len(self.index_order) + len(window_dims)
        others = [dim for dim in range(rank) if dim not in window_dims]
        return [*(others[dim] for dim in self.index_order), *window_dims]


def _lookup(
    shape: list[int],
    indices: Value,
    rows: Sequence[int],
    operand_batch: Sequence[int],
    index_batch: Sequence[int],
) -> _Lookup:
    index_shape = indices.spec.shape[:-1]
    window = [dim for dim in range(len(shape)) if dim not in (*rows, *operand_batch)]
    picks = [dim for dim in range(len(index_shape)) if dim not in index_batch]
    return _Lookup(
        operand_order=[*operand_batch, *sorted(rows), *window],
        index_order=[*index_batch, *picks],
        batch=[shape[dim] for dim in operand_batch],
        rows=[shape[dim] for dim in sorted(rows)],
        window=[shape[dim] for dim in window],
        picks=[index_shape[dim] for dim in picks],
    )


def _gather(emit: Emitter, x: Value, indices: Value) -> Value | None:
    numbers, sizes = emit.params["dimension_numbers"], emit.params["slice_sizes"]
    batch = numbers.operand_batching_dims
    if indices.spec.ndim == 1:
        return emit.reshape(emit.crop(x, sizes), emit.shape)
    if not numbers.start_index_map:
        return None
    # An indexed dim of which longer runs are taken belongs to the window.
    rows = [dim for dim in numbers.start_index_map if sizes[dim] == 1]
    kept = [size if dim in (*rows, *batch) else sizes[dim] for dim, size in enumerate(x.spec.shape)]
    lookup = _lookup(kept, indices, rows, batch, numbers.start_indices_batching_dims)
    table = lookup.table(emit, emit.crop(x, kept))
    if batch:
        entries = emit.step("aten.gather", table, len(batch), lookup.spread_indices(emit, indices))
    else:
        entries = emit.step("aten.index", table, [lookup.indices(emit, indices)])
    order = lookup.entry_order(numbers.offset_dims)
    return emit.untranspose(emit.reshape(entries, [emit.shape[dim] for dim in order]), order)


def _update_window(emit: Emitter, x: Value, update: Value, *starts: Value) -> Value:
    """The update is padded to x's shape, so it is whole along the dims where it is smaller."""
    return emit.result("elementwise_binary", x, emit.pad_to(update, x.spec.shape))


def _scatter(emit: Emitter, x: Value, indices: Value, updates: Value) -> Value | None:
    numbers, shape = emit.params["dimension_numbers"], x.spec.shape
    batch = numbers.operand_batching_dims
    spanned = [
        dim for dim in range(len(shape)) if dim not in (*numbers.inserted_window_dims, *batch)
    ]
    spans = {
        dim: updates.spec.shape[own]
        for dim, own in zip(spanned, numbers.update_window_dims, strict=True)
    }
    sizes = [spans.get(dim, 1) for dim in range(len(shape))]
    if indices.spec.ndim == 1:
        return _update_window(emit, x, emit.reshape(updates, sizes))
    if not numbers.scatter_dims_to_operand_dims:
        return None
    rows = [dim for dim in numbers.scatter_dims_to_operand_dims if sizes[dim] == 1]
    lookup = _lookup(shape, indices, rows, batch, numbers.scatter_indices_batching_dims)
    table, index = lookup.table(emit, x), lookup.spread_indices(emit, indices)
    ordered = emit.transpose(updates, lookup.entry_order(numbers.update_window_dims))
    window = [sizes[dim] for dim in lookup.operand_order[len(batch) + len(rows) :]]
    entries = emit.reshape(ordered, [*lookup.batch, math.prod(lookup.picks), *window])
    op = "aten.scatter_add" if emit.primitive in ("scatter-add", "scatter-sub") else "aten.scatter"
    written = emit.step(op, table, len(batch), index, emit.pad_to(entries, index.spec.shape))
    unmerged = emit.reshape(written, lookup.batch + lookup.rows + lookup.window)
    return emit.untranspose(unmerged, lookup.operand_order)


TRANSLATIONS: dict[str, Translation] = {
    "dynamic_update_slice": _update_window,
    "gather": _gather,
    "scatter": _scatter,
    **{f"scatter-{kind}": _scatter for kind in ("add", "max", "min", "mul", "sub")},
}
