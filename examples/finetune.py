"""Fine-tunes DistilGPT-2 on a few sentences, with data and tensor parallelism.

    torchrun --nproc-per-node 4 --master-addr 127.0.0.1 examples/finetune.py --tp 2

It uses NCCL where there are GPUs, and gloo where there are none.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM, AutoTokenizer

import spmd

SENTENCES = [
    "A mesh arranges devices on named axes.",
    "A layout says which axis cuts each dim of a tensor.",
    "A partial tensor holds a sum that is still to be taken.",
    "A plan gives every tensor of a model its layout.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes a GPT-2 model.")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    dp = dist.get_world_size() // args.tp
    device_mesh = init_device_mesh(device, (dp, args.tp), mesh_dim_names=("dp", "tp"))

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    tokens = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    labels = tokens.input_ids.masked_fill(tokens.attention_mask == 0, -100)
    batch = {"input_ids": tokens.input_ids, "labels": labels, "use_cache": False}

    model = AutoModelForCausalLM.from_pretrained(args.model).train()
    pins = {"input_ids": "[dp, _]", "*.c_proj.weight": "[tp, _]", "*.wte.weight": "[tp, _]"}
    graph = spmd.torch.capture(model, (), batch)
    plan = spmd.propagate(graph, spmd.make_mesh(dp=dp, tp=args.tp), pins, training=True)
    model = spmd.torch.parallelize(model, plan, device_mesh)

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for step in range(args.steps):
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
