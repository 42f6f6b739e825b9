"""Times a training step beside `parallelize_module` with FSDP2, on 2 x 2 gloo processes.

Both run a 2-layer Llama with the batch over dp, Megatron's layout over tp, and every weight also
stored cut over dp. They take turns, and each one's median step, with its optimizer update, counts.
"""

from __future__ import annotations

import copy
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import spmd
from spmd.torch._launch import launch
from timing import Row, compared

BATCH, SEQ, STEPS, WARM_UP = 8, 64, 40, 3
COLUMNS = (
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "mlp.gate_proj",
    "mlp.up_proj",
)
ROWS = ("self_attn.o_proj", "mlp.down_proj")


def with_fsdp2(model: Any, device_mesh: Any) -> Any:
    styles = {name: ColwiseParallel() for name in COLUMNS} | {n: RowwiseParallel() for n in ROWS}
    for layer in model.model.layers:
        parallelize_module(layer, device_mesh["tp"], styles)
        fully_shard(layer, mesh=device_mesh["dp"])
    return fully_shard(model, mesh=device_mesh["dp"])


def with_spmd(model: Any, device_mesh: Any, inputs: dict[str, Any]) -> Any:
    pins = {"input_ids": "[dp, _]", "*norm.weight": "[dp]"}
    pins |= {"*.embed_tokens.weight": "[dp, _]", "lm_head.weight": "[dp, _]"}
    pins |= {f"*.{name}.weight": "[(tp,dp), _]" for name in COLUMNS}
    pins |= {f"*.{name}.weight": "[dp, tp]" for name in ROWS}
    # Pinning these results keeps the work itself laid out as the peer's is.
    pins |= {f"*.{name}.linear": "[dp, _, tp]" for name in COLUMNS}
    pins |= {f"*.{name}.linear": "[dp, _, _]{sum:tp}" for name in ROWS}
    pins |= {"*.embedding": "[dp, _, _]", "logits": "[dp, _, _]"}
    graph = spmd.torch.capture(model, (), inputs)
    plan = spmd.propagate(graph, spmd.make_mesh(dp=2, tp=2), pins, training=True)
    return spmd.torch.parallelize(model, plan, device_mesh)


def _on_each_rank() -> dict[str, float]:
    device_mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=512,
        hidden_size=128,
        intermediate_size=352,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(512, (BATCH, SEQ))
    own = ids.chunk(2)[device_mesh.get_local_rank("dp")]
    whole, local = ({"input_ids": x, "labels": x, "use_cache": False} for x in (ids, own))
    runs = {
        "spmd": (with_spmd(model, device_mesh, whole), whole),
        "fsdp2": (with_fsdp2(copy.deepcopy(model), device_mesh), local),
    }
    optimizers = {name: torch.optim.SGD(m.parameters(), lr=0.01) for name, (m, _) in runs.items()}
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(WARM_UP + STEPS):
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
    medians = launch(4, _on_each_rank)[0]
    yield compared(
        "A training step", "FSDP2 with tensor parallel", medians["fsdp2"], medians["spmd"]
    )
