"""Train one step on local processes, and compare it with one process and with the plan."""

from __future__ import annotations

import argparse
import dataclasses
import math
import os
from typing import Any

from rich.console import Group

from spmd._cli import cluster, model, pins, values
from spmd._core import ProcessMesh, ShardingError
from spmd._graph import Graph
from spmd._plan.cluster import Cluster
from spmd._plan.optimize import NoPlanFitsError, optimize
from spmd._plan.plan import Plan
from spmd._plan.propagate import propagate
from spmd._report import facts, terminal
from spmd._text.units import format_bytes
from spmd.models._catalog import hugging_face_config

EXAMPLE = (
    "spmd verify llama3-8b --mesh dp=2,tp=2\n"
    "  spmd verify gpt2 --mesh tp=2 --shard '*.c_proj.weight=[tp,_]'"
)

_MOST_PROCESSES, _MOST_PARAMETERS = 16, 30_000_000


@dataclasses.dataclass
class _Job:
    source: str | dict[str, Any]  # The path of a .pt2 file, or a Hugging Face config.
    mesh: ProcessMesh
    cluster: Cluster
    pins: dict[str, Any] | None
    has_limit: bool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model.add_arguments(parser, None)
    values.add_mesh(parser)
    pins.add_arguments(parser)
    cluster.add_arguments(parser, "cpu")


def _build(job: _Job) -> tuple[Any, Any, Any, dict[str, Any]]:
    """The module, its args and kwargs, and the settings that were reduced."""
    import torch

    if isinstance(job.source, str):
        from spmd.torch._exported import load_exported

        return *load_exported(job.source), {}
    from spmd.torch import _hugging_face as hf

    def count(fields: dict[str, Any]) -> int:
        with torch.device("meta"):
            return int(hf.make_model(hf.make_config(fields), torch.float32).num_parameters())

    changes = hf.reduced(job.source, job.mesh.size) if count(job.source) > _MOST_PARAMETERS else {}
    if changes and count(job.source | changes) > _MOST_PARAMETERS:
        raise ShardingError(
            "the model is too large to train here, and spmd cannot reduce its config; pass a "
            "small one."
        )
    torch.manual_seed(0)
    module = hf.make_model(hf.make_config(job.source | changes), torch.float32).eval()
    unit = math.lcm(job.mesh.size, 2)
    longest = getattr(module.config, "max_position_embeddings", None) or 4 * unit
    return module, (), hf.make_inputs(module, unit, min(4 * unit, longest)), changes


def _plan(job: _Job, graph: Graph) -> Plan:
    if job.pins is not None:
        return propagate(graph, job.mesh, job.pins, training=True, cluster=job.cluster)
    if job.has_limit:
        return optimize(graph, job.mesh, job.cluster)
    try:  # With memory to spare, a model this small is fastest on one device, which checks nothing.
        return optimize(graph, job.mesh, job.cluster, memory="1 B")
    except NoPlanFitsError as error:
        return optimize(graph, job.mesh, job.cluster, memory=1.1 * error.plan.memory + 1024)


def _on_each_rank(job: _Job) -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    from spmd.torch import _verify, capture, parallelize

    device_mesh = init_device_mesh(
        "cpu", tuple(job.mesh.shape), mesh_dim_names=tuple(job.mesh.dim_names)
    )
    try:
        module, args, kwargs, changes = _build(job)
        plan = _plan(job, capture(module, args, kwargs))
        comparison = _verify.compare_step(
            module, parallelize(module, plan, device_mesh), plan, kwargs, args
        )
    except ShardingError as error:  # The same on every rank.
        return type(error)(str(error))
    how = (
        "propagated from the pins"
        if job.pins is not None
        else f"optimised within {format_bytes(plan.cluster.memory)}"
    )
    return (
        comparison,
        changes,
        f"{how}, with {len(plan.collectives)} collectives and {len(plan.recomputed)} recomputed "
        f"blocks",
    )


def run(args: argparse.Namespace) -> tuple[Any, Any]:
    mesh = values.parse_mesh(args.mesh)
    if mesh.size > _MOST_PROCESSES:
        raise ShardingError(
            f"mesh {mesh} would start {mesh.size} processes; use at most {_MOST_PROCESSES}."
        )
    source: str | dict[str, Any]
    if model.is_exported(args.model):
        source = os.path.expanduser(args.model)
        model.require("verify", "torch")
    else:
        name = model.built_in(args.model)
        source = hugging_face_config(name) if name else model.read_config(args.model)
        model.require("verify", "torch", "transformers")
    job = _Job(source, mesh, cluster.read(args), pins.read(args, mesh), args.memory is not None)
    with model.progress(f"Training a step on {mesh.size} local processes"):
        from spmd.torch._launch import launch

        outcome = launch(mesh.size, _on_each_rank, job)[0]
    if isinstance(outcome, ShardingError):
        raise outcome

    result, changes, how = outcome
    passed = result.values_agree and result.traffic_agrees
    data = {"model": args.model, "mesh": facts.mesh(mesh), "reduced_to": changes, "plan": how}
    rows = [["loss", f"{result.loss:.6f}", f"one process: {result.expected_loss:.6f}"]]
    rows.append(
        ["gradients", f"{result.gradient_error:.1e}", "worst error, relative to the largest"]
    )
    for kind in sorted(result.planned.keys() | result.observed.keys()):
        rows.append(
            [kind, f"{result.observed.get(kind, 0)} bytes", f"plan: {result.planned.get(kind, 0)}"]
        )
    notes = [f"{args.model} on mesh {mesh}, over {mesh.size} gloo processes", f"The plan is {how}."]
    if changes:
        sizes = ", ".join(f"{key} {size}" for key, size in changes.items() if "token_id" not in key)
        notes.append(f"The model is checked at a reduced size: {sizes}.")
    if not result.is_even:
        notes.append("Some shards are uneven, so bytes need only agree within a factor of 2.")
    verdict = terminal.line(
        "Passed." if passed else "FAILED.", "bold green" if passed else "bold red"
    )
    text = Group(*map(terminal.line, notes), "", terminal.table([], rows), "", verdict)
    return data | dataclasses.asdict(result) | {"passed": passed}, text
