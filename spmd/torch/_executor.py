"""Runs a plan's forward and backward programs on one rank's local tensors.

Each op keeps an autograd graph of its own, and the plan, not autograd, orders the backward pass.
So every rank issues the same collectives in the same order, whatever its shards hold.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from spmd._core import Inference
from spmd._graph.plan import Plan
from spmd._runtime.call import Call, Local
from spmd._runtime.execute import SEED_STRIDE, lower
from spmd.torch._arrays import TorchArrays
from spmd.torch._buckets import Gathers, Reductions
from spmd.torch._exchange import Groups, all_reduce, follow, route

_XP = TorchArrays()
_NO_GRADIENT = -1


class _Statistic(torch.autograd.Function):  # type: ignore[misc]
    """An all-reduce inside an op. Ranks use its result differently, so its gradient is summed."""

    @staticmethod
    def forward(ctx: Any, part: torch.Tensor, op: str, group: Any) -> torch.Tensor:
        ctx.op, ctx.group = op, group
        return all_reduce(part, op, group)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        if ctx.op != "sum":
            raise RuntimeError(f"no gradient passes through an all-reduce by {ctx.op}")
        return all_reduce(gradient, "sum", ctx.group), None, None


class _Op:
    def __init__(self, groups: Groups, op: Inference, call: Call) -> None:
        self.local = Local(_XP, op, call, groups.rank, ())
        self.statistics = [(c.op, groups.along(c.axes)) for c in op._statistics]
        self.is_random = op._is_random

    def run(self, inputs: Sequence[torch.Tensor], seeds: torch.Generator) -> list[torch.Tensor]:
        scope: Any = contextlib.nullcontext()
        if self.is_random:
            seed = int(torch.randint(2**31, (), generator=seeds, device="cpu"))
            scope = _XP.seeded(seed + SEED_STRIDE * self.local.shard._index)
        self.local.inputs = inputs
        program, received = lower(self.local), None
        try:
            with scope:
                for op, group in self.statistics:
                    received = _Statistic.apply(program.send(received), op, group)
                program.send(received)
        except StopIteration as end:
            return list(end.value)
        finally:
            self.local.inputs = ()
        raise RuntimeError(f"{self.local.op._name} issues more all-reduces than its rule declares")


@dataclass
class Tape:
    """What one forward pass leaves for its backward pass."""

    sources: dict[int, torch.Tensor]
    ops: dict[int, tuple[list[torch.Tensor], list[Any]]] = field(default_factory=dict)
    gathered: dict[int, tuple[torch.Tensor, int]] = field(default_factory=dict)  # With its bytes.


class Executor:
    def __init__(self, plan: Plan, calls: Sequence[Call], groups: Groups, seed: int) -> None:
        self._seeds = torch.Generator().manual_seed(seed)
        self._forward: list[tuple[Any, ...]] = []
        self._reads: dict[int, list[int]] = {}  # Each node's input slots.
        self._last_read: dict[int, int] = {}
        for index, (kind, *fields) in enumerate(plan._core.instructions()):
            if kind == "move":
                reads = [fields[0]]
                self._forward.append((None, reads, [fields[1]], route(groups, *fields[2:])))
            else:
                node, reads, writes, op = fields
                self._reads[node] = reads
                self._forward.append((node, reads, writes, _Op(groups, op, calls[node])))
            self._last_read.update(dict.fromkeys(reads, index))

        self.loss, self.gradients, dropped, instructions = plan._core.backward() or (
            None,
            {},
            [],
            [],
        )
        self._dropped = set(dropped)
        self._backward = [
            step if step[0] == "run" else (*step[:3], route(groups, *step[3:]))
            for step in instructions
        ]
        stored = {value.id for value in plan.graph._sources["parameter"].values()}
        self._gathers = Gathers(
            (reads[0], writes[0], steps)
            for node, reads, writes, steps in self._forward
            if node is None and reads[0] in stored
        )
        self._regathers = Gathers(step[1:] for step in self._backward if step[0] == "regather")
        self._varying = {step[1]: step[2] for step in instructions if step[0] == "run"}
        self._first_reader = {
            slot: node
            for node in reversed(self._reads)
            if node in self._varying
            for slot in self._reads[node]
        }

    def forward(
        self, sources: Mapping[int, torch.Tensor], wanted: Sequence[int], tape: Tape | None
    ) -> list[torch.Tensor]:
        slots = dict(sources)
        ready: dict[int, torch.Tensor] = {}
        shared: set[int] = set()  # Gathered parameters whose memory another tensor uses too.
        for index, (node, reads, writes, action) in enumerate(self._forward):
            inputs = [slots[slot] for slot in reads]
            if node is None:
                is_stored = writes[0] in self._gathers
                results = [
                    self._gathers.take(writes[0], sources, ready)
                    if is_stored
                    else follow(action, inputs[0])
                ]
                if _address(results[0]) == _address(inputs[0]):
                    shared.update(writes)
            elif tape is None or node not in self._varying:
                results = action.run(inputs, self._seeds)
            else:
                results = self._record(node, action, inputs, tape)
            slots.update(zip(writes, results, strict=True))
            for slot in self._dropped.intersection(reads) if tape else ():
                if any(_address(result) == _address(slots[slot]) for result in results):
                    shared.add(slot)
            for slot in set(reads):
                if self._last_read[slot] == index and slot not in wanted:
                    tensor = slots.pop(slot)
                    if tape and slot in self._dropped and slot not in shared:
                        tape.gathered[slot] = tensor, tensor.untyped_storage().nbytes()
                        tensor.untyped_storage().resize_(0)
        return [slots[value] for value in wanted]

    def _record(
        self, node: int, op: _Op, inputs: list[torch.Tensor], tape: Tape
    ) -> list[torch.Tensor]:
        pairs = zip(inputs, self._varying[node], strict=True)
        leaves = [x if slot == _NO_GRADIENT else x.detach().requires_grad_() for x, slot in pairs]
        with torch.enable_grad():
            results = op.run(leaves, self._seeds)
        tape.ops[node] = leaves, results
        return [result.detach() for result in results]

    def backward(self, tape: Tape, seed: torch.Tensor) -> dict[int, torch.Tensor]:
        """The local gradient of each source that has one, from the loss's."""
        slots = {0: seed}

        def add(slot: int, term: torch.Tensor) -> None:
            slots[slot] = slots[slot] + term if slot in slots else term

        buckets = Reductions(add)
        ready: dict[int, torch.Tensor] = {}
        for kind, *fields in self._backward:
            if kind == "run":
                self._differentiate(tape, slots, add, *fields)
                continue
            source, target, steps = fields
            if kind == "regather":
                self._restore(tape, target, self._regathers.take(target, tape.sources, ready))
            elif kind == "finish" and steps and steps[-1].kind in ("all_reduce", "reduce_scatter"):
                buckets.add(steps[-1], follow(steps[:-1], slots.pop(source)), target)
            else:
                add(target, follow(steps, slots.pop(source)))
        buckets.flush()
        return {value: slots[slot] for value, (slot, _) in self.gradients.items()}

    def _restore(self, tape: Tape, slot: int, values: torch.Tensor | None) -> None:
        """Gives a gathered parameter its memory back. Zeros serve where backward ignores it."""
        if slot in tape.gathered:
            tensor, size = tape.gathered[slot]
            is_empty = tensor.untyped_storage().nbytes() < size
            tensor.untyped_storage().resize_(size)
            if values is not None:
                tensor.data.copy_(values)  # Through `.data`, autograd sees no change.
            elif is_empty:
                tensor.data.zero_()

    def _differentiate(
        self,
        tape: Tape,
        slots: dict[int, torch.Tensor],
        add: Any,
        node: int,
        inputs: list[int],
        outputs: list[int],
    ) -> None:
        for slot in self._reads[node]:
            self._restore(tape, slot, None)
        leaves, results = tape.ops.pop(node)
        given = [
            (y, slots.pop(s)) for y, s in zip(results, outputs, strict=True) if s != _NO_GRADIENT
        ]
        given = [(y, gradient) for y, gradient in given if y.requires_grad]
        varying = [
            (x, slot) for x, slot in zip(leaves, inputs, strict=True) if slot != _NO_GRADIENT
        ]
        terms: Sequence[Any] = [None] * len(varying)
        if given:
            ys, gradients = zip(*given, strict=True)
            terms = torch.autograd.grad(ys, [x for x, _ in varying], gradients, allow_unused=True)
        for (x, slot), term in zip(varying, terms, strict=True):
            add(slot, torch.zeros_like(x) if term is None else term.to_dense())
        for slot in self._reads[node]:
            if self._first_reader[slot] == node:
                tape.gathered.pop(slot, None)


def _address(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())
