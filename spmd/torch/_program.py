"""A plan's instructions, prepared for one rank.

The plan, not autograd, orders the backward pass. Ops whose gradients follow one another with no
move between them form a *segment*, and share an autograd graph that ends at the segment's edges.
So every rank issues the same collectives in the same order, whatever its shards hold.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from spmd import _core
from spmd._runtime import program
from spmd._runtime.call import Call, Local
from spmd._runtime.torch_arrays import TorchArrays
from spmd.torch._aten import Fallback
from spmd.torch._exchange import Step, route
from spmd.torch._groups import Group, Groups
from spmd.torch._hand_written import HandWritten
from spmd.torch._wrapper import localize

NO_GRADIENT, CONNECTED = -1, -2


@dataclass(eq=False)
class Segment:
    runs: list[Run] = field(default_factory=list)


@dataclass(eq=False)
class Run:
    reads: list[int]
    writes: list[int]
    local: Local
    statistics: Sequence[tuple[str, Group]]  # Each all-reduce's reduction and group.
    is_random: bool
    hand_written: HandWrittenBackward | None = None
    is_replayed: bool = False
    segment: Segment | None = None
    # The gradient slot of each input and output, or CONNECTED where autograd alone passes it on.
    input_gradients: list[int] = field(default_factory=list)
    output_gradients: list[int] = field(default_factory=list)


@dataclass(eq=False)
class Move:
    """One tensor's move, or those of a bucket, whose last steps run as one collective."""

    reads: list[int]
    writes: list[int]
    routes: list[list[Step]]
    is_gather: bool  # Of the forward pass's tensors, not of gradients.
    bucket: int | None


def _merged(instructions: Sequence[Any]) -> Iterator[Any]:
    """A bucket runs when its first parameter is needed, or its last gradient is ready."""
    buckets: dict[Any, list[Move]] = defaultdict(list)
    for move in instructions:
        if isinstance(move, Move) and move.bucket is not None:
            buckets[move.is_gather, move.bucket].append(move)
    for step in instructions:
        if not isinstance(step, Move) or step.bucket is None:
            yield step
            continue
        moves = buckets[step.is_gather, step.bucket]
        if step is moves[0 if step.is_gather else -1]:
            reads, writes = [m.reads[0] for m in moves], [m.writes[0] for m in moves]
            yield Move(reads, writes, [m.routes[0] for m in moves], step.is_gather, step.bucket)


class Pass:
    """Forward instructions. `frees` lists, for each, the slots that nothing later reads."""

    def __init__(self, instructions: Sequence[Run | Move], kept: Sequence[int] = ()) -> None:
        self.instructions: list[Run | Move] = list(_merged(instructions))
        last = {s: n for n, i in enumerate(self.instructions) for s in (*i.writes, *i.reads)}
        self.frees: list[list[int]] = [[] for _ in self.instructions]
        for slot in last.keys() - set(kept):
            self.frees[last[slot]].append(slot)
        self.inputs = last.keys() - {slot for i in instructions for slot in i.writes}


class HandWrittenBackward:
    """A `custom_backward` node's own program, which moves nothing between ranks."""

    def __init__(self, kernel: HandWritten, op: _core.Inference, groups: Groups) -> None:
        plan, graph = kernel.plan_for(op), kernel.graph
        self.value_count = kernel.value_count
        self.sources = [value.id for value in kernel.sources]
        self.results = [value.id for value in kernel.results]
        self.program = Program(plan, graph._calls, groups, self.results)
        self.constants = {i: localize(t, plan.spec(i), groups) for i, t in graph._constants.items()}
        # The inputs never move, so their gradients may have other shapes than their shards.
        inputs = range(self.value_count, self.value_count + len(self.results))
        self.input_shapes = {
            index: op._input_as_cut(index).local_shape(groups.rank) for index in inputs
        }


def _prepare(step: program.Run, call: Call, groups: Groups, is_differentiated: bool) -> Run:
    local = Local(TorchArrays(), step.op, call, groups.rank, ())
    statistics = [(c.op or "sum", groups.along(c.axes)) for c in step.op._statistics]
    run = Run(step.reads, step.writes, local, statistics, step.op._is_random)
    if isinstance(call.kernel, Fallback):
        run.is_random = call.kernel.may_draw
    if isinstance(call.kernel, HandWritten) and is_differentiated:
        run.hand_written = HandWrittenBackward(call.kernel, step.op, groups)
        run.is_random = run.hand_written.program.is_random
    return run


class Program:
    def __init__(
        self, plan: _core.Plan, calls: Sequence[Call], groups: Groups, wanted: Sequence[int]
    ) -> None:
        def move(step: program.Move, is_gather: bool) -> Move:
            steps = route(groups, step.before, step.after)
            return Move([step.source], [step.target], [steps], is_gather, step.bucket)

        steps_back = program.backward(plan)
        differentiated = {s.node for s in steps_back if isinstance(s, program.Differentiate)}
        runs: dict[int, Run] = {}
        forward: list[Run | Move] = []
        for step in program.forward(plan):
            if isinstance(step, program.Move):
                forward.append(move(step, is_gather=True))
                continue
            runs[step.node] = _prepare(step, calls[step.node], groups, step.node in differentiated)
            forward.append(runs[step.node])

        backward: list[Run | Move | Pass] = []
        for back in steps_back:
            if isinstance(back, program.Move):
                backward.append(move(back, is_gather=isinstance(back, program.Regather)))
            elif isinstance(back, program.Replay):
                replayed = [forward[index] for index in back.indices]
                backward.append(Pass(replayed))
                for run in (each for each in replayed if isinstance(each, Run)):
                    run.is_replayed = True
            else:
                run = runs[back.node]
                run.input_gradients = back.input_gradients
                run.output_gradients = back.output_gradients
                backward.append(run)

        self.forward, self.backward = Pass(forward, wanted), _in_segments(backward)
        # The slots that are kept for a replay, and the last one that reads each.
        self.checkpoints = {s: i for i in self.backward if isinstance(i, Pass) for s in i.inputs}
        self.gradients = {value: slot for value, (slot, _) in plan.gradients().items()}
        self.dropped = plan.dropped()
        self.regathered = {s.source for s in steps_back if isinstance(s, program.Regather)}
        self.is_random = any(run.is_random for run in runs.values())


def _in_segments(instructions: Sequence[Run | Move | Pass]) -> list[Segment | Move | Pass]:
    """An op that all-reduces stands alone, so that its backward runs on idle ranks too."""
    result: list[Segment | Move | Pass] = []
    sources: dict[int, set[int]] = {}  # In the open segment: the slots behind each gradient.
    for run in _merged(instructions):
        if not isinstance(run, Run):
            result.append(run)
            continue
        segment = result[-1] if result else None
        outputs = zip(run.writes, run.output_gradients, strict=True)
        if not (
            isinstance(segment, Segment)
            and not (run.statistics or segment.runs[-1].statistics)
            and run.is_replayed == segment.runs[-1].is_replayed
            and all(sources.get(gradient, {slot}) == {slot} for slot, gradient in outputs)
        ):
            segment, sources = Segment(), {}
            result.append(segment)
        segment.runs.append(run)
        run.segment = segment
        for slot, gradient in zip(run.reads, run.input_gradients, strict=True):
            if gradient != NO_GRADIENT:
                sources.setdefault(gradient, set()).add(slot)
    _connect(result)
    return result


def _connect(instructions: Sequence[Segment | Move | Pass]) -> None:
    segments = [i for i in instructions if isinstance(i, Segment)]
    filled = {
        0,
        *(s for i in instructions if isinstance(i, Move) and not i.is_gather for s in i.writes),
    }
    for segment in segments:
        made = {g for run in segment.runs for g in run.output_gradients} - {NO_GRADIENT}
        for run in segment.runs:
            run.input_gradients = [CONNECTED if g in made else g for g in run.input_gradients]
            filled.update(run.input_gradients)
    for run in (run for segment in segments for run in segment.runs):
        run.output_gradients = [g if g in filled else CONNECTED for g in run.output_gradients]
