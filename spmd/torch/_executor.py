"""Runs a rank's program, forward and backward, on its local tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from spmd._runtime.execute import drawing, lower
from spmd.torch._dropping import Dropping
from spmd.torch._exchange import follow, together
from spmd.torch._groups import Group
from spmd.torch._program import (
    CONNECTED,
    NO_GRADIENT,
    HandWrittenBackward,
    Move,
    Pass,
    Program,
    Run,
    Segment,
)

Slots = dict[int, torch.Tensor]


class _Statistic(torch.autograd.Function):  # type: ignore[misc]
    """An all-reduce inside an op. Ranks use its result differently, so its gradient is summed."""

    @staticmethod
    def forward(ctx: Any, part: torch.Tensor, op: str, group: Group) -> torch.Tensor:
        ctx.op, ctx.group = op, group
        return group.all_reduce(part.clone(memory_format=torch.contiguous_format), op)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        if ctx.op != "sum":
            raise RuntimeError(f"no gradient passes through an all-reduce by {ctx.op}")
        terms = gradient.clone(memory_format=torch.contiguous_format)
        return ctx.group.all_reduce(terms, "sum"), None, None


class _Entry(torch.autograd.Function):  # type: ignore[misc]
    """Where a segment's graph starts. Unlike a leaf, it does not keep the tensor alive."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return x.detach()


class _CustomBackward(torch.autograd.Function):  # type: ignore[misc]
    """A `custom_backward` node, on its values, inputs and saved tensors."""

    @staticmethod
    def forward(ctx: Any, backward: HandWrittenBackward, seed: int | None, *operands: Any) -> Any:
        ctx.hand_written, ctx.seed = backward, seed
        ctx.save_for_backward(*operands[backward.value_count + len(backward.results) :])
        return tuple(value.detach() for value in operands[: backward.value_count])

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        backward, saved = ctx.hand_written, ctx.saved_tensors
        sources = dict(zip(backward.sources, (*gradients, *saved), strict=True))
        execution = Execution(backward.program, sources | backward.constants, ctx.seed, False)
        found = execution.forward(backward.results)
        return None, None, *[None] * len(gradients), *found, *[None] * len(saved)


def _call(run: Run, inputs: Sequence[torch.Tensor], seed: int | None) -> list[torch.Tensor]:
    if run.hand_written:
        return list(_CustomBackward.apply(run.hand_written, seed, *inputs))
    local = run.local
    local.inputs = inputs
    program, received = lower(local), None
    try:
        with drawing(local, seed):
            for op, group in run.statistics:
                received = _Statistic.apply(program.send(received), op, group)
            program.send(received)
    except StopIteration as end:
        return list(end.value)
    finally:
        local.inputs = ()
    raise RuntimeError(f"{local.op._name} issues more all-reduces than its rule declares")


class Execution:
    """One call of the module: its forward pass, and what that leaves for its backward pass."""

    def __init__(self, program: Program, sources: Slots, seed: int | None, trains: bool) -> None:
        """All ranks give the same seed, if the program is random."""
        self._program, self._sources, self._trains = program, sources, trains
        self._generator = None if seed is None else torch.Generator().manual_seed(seed)
        self._anchor = torch.empty(0, requires_grad=True)
        self._seeds: dict[Run, int] = {}
        self._checkpoints: Slots = {}
        self._dropping = Dropping(program.dropped)
        self._entries: dict[Segment, list[tuple[Any, ...]]] = defaultdict(list)
        self._exits: dict[Segment, list[tuple[int, Any]]] = defaultdict(list)

    def forward(self, wanted: Sequence[int]) -> list[torch.Tensor]:
        slots = dict(self._sources)
        self._run_pass(self._program.forward, slots, is_replay=False)
        return [slots[value].detach() for value in wanted]

    def _run_pass(self, instructions: Pass, slots: Slots, is_replay: bool) -> None:
        is_first = self._trains and not is_replay
        drops = is_first and bool(self._program.dropped)
        checkpoints = self._program.checkpoints if is_first else ()
        with torch.set_grad_enabled(self._trains):
            for step, frees in zip(instructions.instructions, instructions.frees, strict=True):
                if isinstance(step, Move):
                    results = _move(step, [slots[slot].detach() for slot in step.reads])
                else:
                    results = self._run(step, slots, self._trains and step.is_replayed == is_replay)
                slots.update(zip(step.writes, results, strict=True))
                del results
                if drops:
                    self._dropping.track(step.reads, step.writes, slots)
                for slot in (*step.reads, *step.writes) if checkpoints else ():
                    if slot in checkpoints:
                        self._checkpoints[slot] = slots[slot].detach()
                for slot in frees:
                    del slots[slot]
                    if drops:
                        self._dropping.release(slot)

    def _run(self, run: Run, slots: Slots, records: bool) -> list[torch.Tensor]:
        if run.is_random and run not in self._seeds:
            self._seeds[run] = int(
                torch.randint(2**31, (), generator=self._generator, device="cpu")
            )
        if run.segment is None or not records:
            return _call(run, [slots[slot].detach() for slot in run.reads], self._seeds.get(run))
        inputs = []
        for index, (slot, gradient) in enumerate(zip(run.reads, run.input_gradients, strict=True)):
            x = slots[slot] if gradient == CONNECTED else slots[slot].detach()
            if gradient >= 0:
                if run.hand_written and index in run.hand_written.input_shapes:
                    x = x.new_zeros(()).expand(run.hand_written.input_shapes[index])
                x = _Entry.apply(self._anchor, x)
                self._entries[run.segment].append(
                    (gradient, get_gradient_edge(x), x.shape, x.dtype)
                )
            inputs.append(x)
        results = _call(run, inputs, self._seeds.get(run))
        for result, gradient in zip(results, run.output_gradients, strict=True):
            if gradient not in (CONNECTED, NO_GRADIENT):
                self._exits[run.segment].append(
                    (gradient, get_gradient_edge(result) if result.requires_grad else None)
                )
        return results

    def backward(self, seed: torch.Tensor) -> Slots:
        """The local gradient of each source that has one, from the loss's."""
        program, slots, kept = self._program, {0: seed}, self._checkpoints
        for step in program.backward:
            if isinstance(step, Segment):
                self._differentiate(step, slots)
            elif isinstance(step, Pass):
                last = program.checkpoints
                inputs = {s: kept.pop(s) if last[s] is step else kept[s] for s in step.inputs}
                self._run_pass(step, inputs, is_replay=True)
                del inputs
            elif step.is_gather:
                self._regather(step)
            else:
                _add(slots, step.writes, _move(step, [slots.pop(slot) for slot in step.reads]))
        return {value: slots[slot] for value, slot in program.gradients.items()}

    def _regather(self, move: Move) -> None:
        gathered = _move(move, [self._sources[slot] for slot in move.reads])
        for slot, values in zip(move.writes, gathered, strict=True):
            self._dropping.refill(slot, values)

    def _differentiate(self, segment: Segment, slots: Slots) -> None:
        exits = [(edge, slots.pop(slot)) for slot, edge in self._exits.pop(segment)]
        exits = [(edge, gradient) for edge, gradient in exits if edge is not None]
        entries = self._entries.pop(segment)
        terms: Sequence[Any] = [None] * len(entries)
        if exits:
            edges, gradients = zip(*exits, strict=True)
            terms = torch.autograd.grad(
                edges, [e[1] for e in entries], gradients, allow_unused=True
            )
        terms = [
            torch.zeros(shape, dtype=dtype) if term is None else term.to_dense()
            for (_, _, shape, dtype), term in zip(entries, terms, strict=True)
        ]
        _add(slots, [entry[0] for entry in entries], terms)


def _add(slots: Slots, targets: Sequence[int], terms: Sequence[torch.Tensor]) -> None:
    for slot, term in zip(targets, terms, strict=True):
        slots[slot] = slots[slot] + term if slot in slots else term


def _move(move: Move, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    if move.bucket is None:
        return [follow(move.routes[0], tensors[0])]
    ready = [follow(steps[:-1], x) for steps, x in zip(move.routes, tensors, strict=True)]
    return together([steps[-1] for steps in move.routes], ready)
