"""Train one step on local processes, and compare it with one process and with the plan."""

from __future__ import annotations

import argparse
import dataclasses
import os
from typing import Any

from rich.console import Group

from spmd._cli import cluster, model, pins, trial, values
from spmd._cli.config import read_config
from spmd._cli.extras import require
from spmd._core import ShardingError
from spmd._report import facts, terminal
from spmd.models._catalog import hugging_face_config

EXAMPLE = (
    "spmd verify llama3-8b --mesh dp=2,tp=2\n"
    "  spmd verify gpt2 --mesh tp=2 --shard '*.c_proj.weight=[tp,_]'"
)

_MOST_PROCESSES = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model.add_arguments(parser, None)
    values.add_mesh(parser)
    pins.add_arguments(parser)
    cluster.add_arguments(parser, "cpu")


def run(args: argparse.Namespace) -> tuple[Any, Any]:
    mesh = values.parse_mesh(args.mesh)
    if mesh.size > _MOST_PROCESSES:
        raise ShardingError(
            f"mesh {mesh} would start {mesh.size} processes; use at most {_MOST_PROCESSES}."
        )
    source: str | dict[str, Any]
    if model.is_exported(args.model):
        source = os.path.expanduser(args.model)
        require("verify", "torch")
    else:
        name = model.built_in(args.model)
        source = hugging_face_config(name) if name else read_config(args.model)
        require("verify", "torch", "transformers")
    job = trial.Job(
        source, mesh, cluster.read(args), pins.read(args, mesh), args.memory is not None
    )
    with terminal.progress(f"Training a step on {mesh.size} local processes"):
        from spmd.torch._launch import launch

        outcome = launch(mesh.size, trial.on_each_rank, job)[0]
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
