"""Times a training step beside FSDP2, on gloo processes with one thread each.

In the small row, overhead matters: a 2-layer Llama at 64 tokens on 2 x 2 processes, with the batch
over dp, Megatron's layout over tp, and every weight also stored cut over dp. In the large row,
compute matters: a 4-layer Llama with grouped heads at 1,024 tokens, fully sharded on 2 processes.
The two sides take turns, and each one's median step, with its optimizer update, counts.
"""

from __future__ import annotations

import copy
import math
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import spmd
from spmd.torch._launch import launch
from timing import Row, compared

WARM_UP = 5
COLUMNS = (
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "mlp.gate_proj",
    "mlp.up_proj",
)
ROWS = ("self_attn.o_proj", "mlp.down_proj")


class Job(NamedTuple):
    axes: dict[str, int]
    config: dict[str, int]
    tokens: tuple[int, int]  # The batch, and the sequence.
    steps: int


SMALL = Job(
    {"dp": 2, "tp": 2},
    {
        "hidden_size": 128,
        "intermediate_size": 352,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    },
    (8, 64),
    40,
)
LARGE = Job(
    {"dp": 2},
    {
        "hidden_size": 256,
        "intermediate_size": 704,
        "num_hidden_layers": 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
    },
    (2, 1024),
    30,
)


def with_fsdp2(model: Any, device_mesh: Any) -> Any:
    styles = {name: ColwiseParallel() for name in COLUMNS} | {n: RowwiseParallel() for n in ROWS}
    for layer in model.model.layers:
        if "tp" in device_mesh.mesh_dim_names:
            parallelize_module(layer, device_mesh["tp"], styles)
        fully_shard(layer, mesh=device_mesh["dp"])
    return fully_shard(model, mesh=device_mesh["dp"])


def pins_like_the_peers(axes: dict[str, int]) -> dict[str, str]:
    pins = {"input_ids": "[dp, _]", "*norm.weight": "[dp]"}
    pins |= {"*.embed_tokens.weight": "[dp, _]", "lm_head.weight": "[dp, _]"}
    # Pinning results keeps the work itself laid out as the peer's is.
    pins |= {"*.embedding": "[dp, _, _]", "logits": "[dp, _, _]"}
    if "tp" not in axes:
        return pins | {"*_proj.weight": "[dp, _]", "*_proj.linear": "[dp, _, _]"}
    pins |= {f"*.{name}.weight": "[(tp,dp), _]" for name in COLUMNS}
    pins |= {f"*.{name}.weight": "[dp, tp]" for name in ROWS}
    pins |= {f"*.{name}.linear": "[dp, _, tp]" for name in COLUMNS}
    return pins | {f"*.{name}.linear": "[dp, _, _]{sum:tp}" for name in ROWS}


def both_sides(job: Job) -> dict[str, tuple[Any, dict[str, Any]]]:
    """Each one's module, and its inputs."""
    device_mesh = init_device_mesh("cpu", (*job.axes.values(),), mesh_dim_names=(*job.axes,))
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=512, **job.config))
    ids = torch.randint(512, job.tokens)
    own = ids.chunk(job.axes["dp"])[device_mesh.get_local_rank("dp")]
    whole, local = ({"input_ids": x, "labels": x, "use_cache": False} for x in (ids, own))
    graph, mesh = spmd.torch.capture(model, (), whole), spmd.make_mesh(**job.axes)
    plan = spmd.propagate(graph, mesh, pins_like_the_peers(job.axes), training=True)
    return {
        "spmd": (spmd.torch.parallelize(model, plan, device_mesh), whole),
        "fsdp2": (with_fsdp2(copy.deepcopy(model), device_mesh), local),
    }


def _on_each_rank(job: Job) -> dict[str, float]:
    runs = both_sides(job)
    optimizers = {name: torch.optim.SGD(m.parameters(), lr=0.01) for name, (m, _) in runs.items()}
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(WARM_UP + job.steps):
        for name, (module, inputs) in runs.items():
            dist.barrier()
            start = time.perf_counter()
            module(**inputs).loss.backward()
            optimizers[name].step()
            optimizers[name].zero_grad()
            dist.barrier()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[WARM_UP:]) for name, times in seconds.items()}


def measure() -> Iterator[Row]:
    for job, work, peer in (
        (SMALL, "A training step at 64 tokens", "FSDP2 with tensor parallel"),
        (LARGE, "A training step at 1,024 tokens", "FSDP2"),
    ):
        medians = launch(math.prod(job.axes.values()), _on_each_rank, job)[0]
        yield compared(work, peer, medians["fsdp2"], medians["spmd"])
