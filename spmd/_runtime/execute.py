"""Runs one sharded op, or a whole plan, on every rank."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from spmd import _core
from spmd._core import DistTensorSpec, Inference, ShardingError
from spmd._runtime.arrays import Array, Arrays, Shards
from spmd._runtime.call import AllReducing, Call, Local, as_list
from spmd._runtime.kernels.registry import kernel_of
from spmd._runtime.shards import all_reduce, run_step

_SEED_STRIDE = 0x9E3779B1  # Keeps the seeds of one op's shards far from those of the next op's.


def drawing(local: Local, seed: int | None) -> contextlib.AbstractContextManager[None]:
    """With a seed that all ranks share, makes replicas draw alike and shards differently."""
    if seed is None:
        return contextlib.nullcontext()
    return local.xp.seeded(seed + _SEED_STRIDE * local.shard._index)


def _idle_results(local: Local) -> list[Array]:
    reduction = local.shard._empty_reduction or "sum"
    return [
        None if is_placeholder else local.xp.identity(reduction, shape, dtype)
        for dtype, shape, is_placeholder in local.results
    ]


def _may_be(shape: Sequence[int], actual: Sequence[int]) -> bool:
    return len(shape) == len(actual) and all(
        n in (-1, m) for n, m in zip(shape, actual, strict=True)
    )


def lower(local: Local) -> AllReducing:
    """All that one rank does for an op. It yields what it all-reduces, and returns its outputs."""
    op, kernel = local.op, kernel_of(local.op)
    results: Any
    if local.is_idle:
        results = _idle_results(local)
    elif kernel:
        results = kernel.run(local, **local.kernel_options)
    else:
        results = local.placed().run()
    if inspect.isgenerator(results):
        results = yield from results
    results = as_list(results)
    if len(results) != len(local.output_shapes):
        raise ShardingError(
            f"{op._name}: the rule gives {len(local.output_shapes)} outputs, "
            f"but the kernel returns {len(results)}."
        )

    outputs = []
    for result, (dtype, shape, is_placeholder) in zip(results, local.results, strict=True):
        if is_placeholder:
            outputs.append(local.xp.full([max(size, 0) for size in shape], 0, dtype))
            continue
        array = local.xp.convert(result, dtype)
        if kernel and kernel.is_reshaped:
            array = array.reshape(shape)
        if list(array.shape) != shape and not _may_be(shape, array.shape):
            raise ShardingError(
                f"{op._name}: the kernel returns shape {list(array.shape)} on rank {local.rank}, "
                f"but the rule gives {op.outputs[len(outputs)]}, whose shard there is {shape}."
            )
        outputs.append(array)
    return outputs


def combine_statistic(xp: Arrays, op: Inference, index: int, parts: Shards) -> Shards:
    """What each rank receives from one of the all-reduces inside `op`."""
    collective = op._statistics[index]
    return all_reduce(xp, parts, op._mesh, collective.axes, collective.op or "sum")


def run_op(
    xp: Arrays,
    op: Inference,
    call: Call,
    inputs: Sequence[Shards],
    exchange: Callable[[Arrays, Inference, int, Shards], Shards] = combine_statistic,
) -> list[Shards]:
    """Runs the ranks in lockstep, on inputs that are laid out as `op` needs."""
    mesh = op._mesh
    parts = {r: Local(xp, op, call, r, [shards[r] for shards in inputs]) for r in mesh.process_ids}
    programs = {rank: lower(local) for rank, local in parts.items()}
    seed = xp.draw_seed() if op._is_random else None

    def advance(rank: int, received: Array, expects_end: bool) -> Any:
        with drawing(parts[rank], seed):
            try:
                result, has_ended = programs[rank].send(received), False
            except StopIteration as end:
                result, has_ended = end.value, True
        if has_ended != expects_end:
            raise ShardingError(
                f"{op._name}: its kernel does not issue the {len(op._statistics)} all-reduces "
                "that its rule declares."
            )
        return result

    received: Shards = dict.fromkeys(parts)
    for index in range(len(op._statistics)):
        sent = {rank: advance(rank, received[rank], False) for rank in parts}
        received = exchange(xp, op, index, sent)
    outputs = {rank: advance(rank, received[rank], True) for rank in parts}
    return [{rank: outputs[rank][i] for rank in parts} for i in range(len(op.outputs))]


def run_program(
    xp: Arrays, program: _core.Program, calls: Sequence[Call], sources: Mapping[int, Shards]
) -> list[tuple[Shards, DistTensorSpec]]:
    """Runs the forward pass on the shards of the graph's sources, which go by value id.

    Gives the graph's outputs, and then the new values of the sources that it updates.
    """
    slots, ops = dict(sources), program.plan.ops()
    in_flight: dict[int, list[Shards]] = {}
    returned = []

    def resharded(instruction: _core.Instruction) -> list[Shards]:
        kind, axes = instruction.step, program.axes(instruction)
        return [
            run_step(xp, kind, axes, program.spec(source), program.spec(target), slots[source])
            for source, target in zip(instruction.reads, instruction.writes, strict=True)
        ]

    for instruction in program.forward():
        results = []
        match instruction.opcode:
            case "compute":
                node, inputs = instruction.node, [slots[slot] for slot in instruction.reads]
                results = run_op(xp, ops[node], calls[node], inputs)
            case "reshard":
                results = resharded(instruction)
            case "start":
                in_flight[instruction.collective] = resharded(instruction)
            case "wait":
                results = in_flight.pop(instruction.collective)
            case "return":
                returned = [(slots[slot], program.spec(slot)) for slot in instruction.reads]
            case "free":
                for slot in instruction.reads:
                    del slots[slot]
        slots.update(zip(instruction.writes, results, strict=False))
    return returned
