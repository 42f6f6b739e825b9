"""Checks the ATen rules on the samples in PyTorch's OpInfo database.

    python tests/support/opinfo.py [--samples N] [--verbose] [OPINFO_NAME ...]

Each sample is run once to record the ATen calls that it makes: those it makes first, and those that
they decompose into. `spmd.check_rule` then runs every strategy of each recorded call.
"""

import argparse
import itertools
import json
import multiprocessing
import random
import sys
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import spmd
from spmd.torch._aten import rule_call

aten = torch.ops.aten
LARGEST_TENSOR = 20_000
# Their results are whatever was in memory, or depend on strides, which a layout does not describe.
UNCOMPARABLE = ("empty", "as_strided", "resize")
# Two axes multiply the strategies, so only calls with this few on one axis get them.
FEW_STRATEGIES = 12
LINES = [spmd.make_mesh(x=2), spmd.make_mesh(x=3)]
GRID = spmd.make_mesh(x=2, y=2)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        copies = pytree.tree_map_only(torch.Tensor, lambda t: t.detach().clone(), (args, kwargs))
        self.calls.append((op, *copies))
        with self:
            result = op.decompose(*args, **kwargs)
        return op(*args, **kwargs) if result is NotImplemented else result


@dataclass
class Tally:
    samples: int = 0
    calls: int = 0
    strategies: int = 0
    ops: Counter = field(default_factory=Counter)
    wrong: list = field(default_factory=list)
    refused: list = field(default_factory=list)
    missed: dict = field(default_factory=lambda: defaultdict(list))
    seen: set = field(default_factory=set)

    def add(self, other):
        for name in ("samples", "calls", "strategies", "ops", "wrong", "refused"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for name, cuts in other.missed.items():
            self.missed[name] += cuts


def is_checkable(op, args, kwargs):
    tensors = [t for t in pytree.tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    return (
        spmd.contains_spmd_rule(str(op))
        and not any(word in str(op) for word in UNCOMPARABLE)
        and not any(argument.is_out for argument in op._schema.arguments)
        and all(t.layout == torch.strided and t.numel() <= LARGEST_TENSOR for t in tensors)
    )


def check_call(tally, op, args, kwargs):
    shown = pytree.tree_map_only(
        torch.Tensor, lambda t: f"{t.dtype}{list(t.shape)}", (args, kwargs)
    )
    label = f"{op}{shown}".replace("torch.", "")
    if label in tally.seen or not is_checkable(op, args, kwargs):
        return
    tally.seen.add(label)
    call = rule_call(op, args, kwargs)
    probes = op is not aten.max_pool2d_with_indices_backward.default  # It trusts its indices.
    try:
        report = spmd.check_rule(
            str(op), call.kernel, mesh=LINES, find_missed=probes, **call.kwargs
        )
        if report.strategies <= 2 * FEW_STRATEGIES:
            grid = spmd.check_rule(
                str(op), call.kernel, mesh=GRID, find_missed=False, **call.kwargs
            )
            report.strategies += grid.strategies
    except (spmd.ShardingError, TypeError) as error:
        (tally.wrong if "wrong strategy" in str(error) else tally.refused).append(
            f"{label}: {error}"
        )
        return
    name = str(op.overloadpacket)
    tally.ops[name] += 1
    tally.calls += 1
    tally.strategies += report.strategies
    tally.missed[name] += report.missed


def check_sample(tally, info, sample):
    recorder = Recorder()
    try:
        # In inference mode, composite ops such as `linear` arrive before they decompose.
        with torch.inference_mode(), recorder:
            info.op(sample.input, *sample.args, **sample.kwargs)
    except (RuntimeError, TypeError, NotImplementedError):
        return
    tally.samples += 1
    for call in recorder.calls:
        check_call(tally, *call)


def has_rule(info):
    names = [info.name, info.aten_name, *(alias.name for alias in info.aliases)]
    words = {name.removeprefix("nn.functional.").replace(".", "_") for name in names if name}
    composites = ("interpolate", "fft_fft", "fft_rfft", "fft_irfft", "__getitem__", "embedding_bag")
    composites += ("grid_sample", "to", "T", "unfold")
    return any(spmd.contains_spmd_rule(f"aten.{word}") or word in composites for word in words)


def check(infos, most_samples=None, seed=0):
    tally = Tally()
    for info in infos:
        torch.manual_seed(seed)
        dtypes = [torch.float64, torch.float32, torch.int64, torch.bool, torch.complex128]
        dtype = next((d for d in dtypes if info.supports_dtype(d, "cpu")), None)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            samples = list(info.sample_inputs("cpu", dtype)) if dtype else []
            if most_samples is not None and len(samples) > most_samples:
                samples = random.Random(seed).sample(samples, most_samples)
            for sample in samples:
                check_sample(tally, info, sample)
    return tally


def check_numbered(index, most_samples):
    return check([op_db[index]], most_samples)


def infos_with_rules():
    return [info for info in op_db if has_rule(info)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--samples", type=int, help="at most this many for each op (default: all)")
    parser.add_argument("--verbose", action="store_true", help="list refusals and missed cuts")
    args = parser.parse_args()
    chosen = [
        i
        for i, info in enumerate(op_db)
        if has_rule(info) and info.name in (args.names or [info.name])
    ]
    tally = Tally()
    with multiprocessing.Pool(initializer=torch.set_num_threads, initargs=[1]) as pool:
        for part in pool.starmap(check_numbered, [(index, args.samples) for index in chosen], 1):
            tally.add(part)

    missed = {name: cuts for name, cuts in tally.missed.items() if cuts}
    details = [f"missed {name}: {len(cuts)}, as {cuts[0]}" for name, cuts in missed.items()]
    details += [f"refused {line}" for line in tally.refused]
    for line in itertools.chain(details if args.verbose else [], tally.wrong):
        print(" ".join(line.split()))
    counts = {name: getattr(tally, name) for name in ("samples", "calls", "strategies")}
    counts |= {"ops": len(tally.ops), "wrong": len(tally.wrong), "refused": len(tally.refused)}
    counts |= {"missed": sum(map(len, missed.values())), "ops_with_missed": len(missed)}
    print(json.dumps(counts))
    return bool(tally.wrong)


if __name__ == "__main__":
    sys.exit(main())
