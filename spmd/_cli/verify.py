"""Train one step on local processes, and compare it with one process and with the plan."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import math
from typing import Any

from spmd import models
from spmd._cli import pins, values
from spmd._core import ProcessMesh, ShardingError
from spmd._plan.plan import Plan, fit_pins, propagate

EXAMPLE = "spmd verify gpt2 --mesh dp=2,tp=2"

_MOST_PROCESSES = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=f"one of: {', '.join(models.names())}")
    parser.add_argument("--mesh", required=True, help="axes and their sizes, such as dp=2,tp=2")
    pins.add_arguments(parser)


def _reduced_sizes(mesh: ProcessMesh) -> dict[str, int]:
    """Every size is a multiple of the number of ranks, so that all shards are even."""
    unit = math.lcm(mesh.size, 2)
    return {
        "layers": 2,
        "heads": unit,
        "width": 8 * unit,
        "vocabulary": 32 * unit,
        "batch": unit,
        "seq": 4 * unit,
    }


def _prepare(mesh: ProcessMesh, layouts: dict[str, Any]) -> tuple[Any, dict[str, Any], Plan]:
    import torch
    import transformers

    from spmd.torch import capture

    transformers.logging.set_verbosity_error()
    size = _reduced_sizes(mesh)
    config = transformers.GPT2Config(
        vocab_size=size["vocabulary"],
        n_positions=size["seq"],
        n_embd=size["width"],
        n_layer=size["layers"],
        n_head=size["heads"],
    )
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(config).eval()
    ids = torch.randint(size["vocabulary"], (size["batch"], size["seq"]))
    inputs = {"input_ids": ids, "labels": ids, "use_cache": False}
    return model, inputs, propagate(capture(model, (), inputs), mesh, layouts, training=True)


def _on_each_rank(mesh: ProcessMesh, layouts: dict[str, Any]) -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    from spmd.torch import _verify, parallelize

    device_mesh = init_device_mesh("cpu", tuple(mesh.shape), mesh_dim_names=tuple(mesh.dim_names))
    try:
        model, inputs, plan = _prepare(mesh, layouts)
        parallel = parallelize(model, plan, device_mesh)
    except ShardingError as error:  # The same on every rank.
        return error
    return _verify.compare_step(model, parallel, plan, inputs)


def run(args: argparse.Namespace) -> tuple[Any, str]:
    mesh = values.parse_mesh(args.mesh)
    if mesh.size > _MOST_PROCESSES:
        raise ShardingError(
            f"mesh {mesh} would start {mesh.size} processes; use at most {_MOST_PROCESSES}."
        )
    own, layouts = models.load(args.model)._default_pins, pins.read(args, mesh)
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise ImportError("this needs PyTorch and Transformers: pip install torch transformers")
    from spmd.torch._launch import launch

    result = launch(
        mesh.size, _on_each_rank, mesh, fit_pins(own, mesh) if layouts is None else layouts
    )[0]
    if isinstance(result, ShardingError):
        raise result

    sizes, passed = _reduced_sizes(mesh), result.values_agree and result.traffic_agrees
    data = {"model": args.model, "mesh": values.mesh_json(mesh), "reduced_to": sizes}
    data |= {**dataclasses.asdict(result), "passed": passed}
    kinds = sorted(result.planned.keys() | result.observed.keys())
    rows = [("loss", f"{result.loss:.6f}", f"one process: {result.expected_loss:.6f}")]
    rows += [("gradients", f"{result.gradient_error:.1e}", "worst error, relative to the largest")]
    rows += [
        (k, f"{result.observed.get(k, 0)} bytes", f"plan: {result.planned.get(k, 0)}")
        for k in kinds
    ]
    lines = [
        f"{args.model} on mesh {mesh}, over {mesh.size} gloo processes, at a reduced size:",
        "  " + ", ".join(f"{name} {size}" for name, size in sizes.items()),
        "",
        *values.table(rows),
        "",
        "Passed." if passed else "FAILED.",
    ]
    return data, "\n".join(lines)
