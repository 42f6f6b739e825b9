"""Has real DTensor run each op that `register_with_dtensor` adds, on OpInfo's samples.

    python tests/support/dtensor_ops.py [SAMPLES]

Each call runs on two gloo processes, with each dim of each operand cut in turn, and with each
operand as a pending sum.
"""

import json
import random
import sys
import warnings
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

if __name__ in ("__main__", "__mp_main__"):
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import spmd
from spmd.torch._launch import launch
from support.distributed import meshes
from support.opinfo import LARGEST_TENSOR, Recorder, label


def tensors_of(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def further_calls():
    """For overloads that few of OpInfo's samples call, or none."""
    aten, generator = torch.ops.aten, torch.Generator().manual_seed(0)

    def x(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    index, table = torch.tensor([[0, 2, 1], [1, 1, 3]]), x(5).sort().values
    return [
        (aten._embedding_bag_forward_only.default, x(4, 3), index.flatten(), torch.tensor([0, 2])),
        (aten.bucketize.Scalar, 0.1, table),
        (aten.searchsorted.Scalar, table, 0.1),
        (aten.copy.default, x(4, 3), x(3)),
        (aten.fill.Tensor, x(4, 3), x()),
        (aten.floor_divide.Scalar, x(4, 3), 0.3),
        (aten.lift_fresh_copy.default, x(4, 3)),
        (aten.linspace.Tensor_Scalar, x(), 2.0, 5),
        (aten.linspace.Scalar_Tensor, 2.0, x(), 5),
        (aten.linspace.Tensor_Tensor, x(), x(), 5),
        (aten.reflection_pad3d.default, x(2, 3, 3, 3, 3), [1, 1, 0, 0, 1, 0]),
        (aten.replication_pad1d.default, x(2, 3, 4), [1, 2]),
        (aten.replication_pad3d.default, x(2, 3, 3, 3, 3), [1, 1, 0, 0, 1, 0]),
        (aten.resize.default, x(4, 3), [2, 6]),
        (aten.scatter.reduce, x(4, 3), 0, index, x(2, 3), {"reduce": "add"}),
        (aten.scatter.value_reduce, x(4, 3), 0, index, 2.0, {"reduce": "multiply"}),
        (aten.soft_margin_loss.default, x(4, 3), x(4, 3).sign()),
        (aten.view_copy.dtype, x(4, 3), torch.int64),
        (aten.zero.default, x(4, 3)),
        (aten._linalg_eigvals.default, x(4, 3, 3)),
        (aten._unsafe_index_put.default, x(4, 3), [torch.tensor([2, 0])], x(2, 3)),
        (aten.norm.ScalarOpt_dim, x(4, 3), 1, [1]),
        (aten.norm.ScalarOpt_dim_dtype, x(4, 3), 2, [1], False, {"dtype": torch.float64}),
        (aten.norm.ScalarOpt_dtype, x(4, 3), 1, {"dtype": torch.float64}),
        (aten.reflection_pad1d_backward.default, x(2, 3, 7), x(2, 3, 4), [1, 2]),
        (aten.replication_pad1d_backward.default, x(2, 3, 7), x(2, 3, 4), [1, 2]),
        (aten.reflection_pad3d_backward.default, x(2, 3, 4, 4, 4), x(2, 3, 2, 2, 2), [1] * 6),
        (aten.replication_pad3d_backward.default, x(2, 3, 4, 4, 4), x(2, 3, 2, 2, 2), [1] * 6),
    ]


def recorded_calls(ops, infos, most_samples):
    """Calls of these ops that the samples make, forward and backward."""
    calls, counts = {}, Counter()
    for op, *args in (call for call in further_calls() if call[0] in ops):
        kwargs = args.pop() if isinstance(args[-1], dict) else {}
        calls[label(op, (args, kwargs))] = op, args, kwargs
    for info in infos:
        dtypes = [torch.float64, torch.float32, torch.int64, torch.bool, torch.complex128]
        dtype = next((d for d in dtypes if info.supports_dtype(d, "cpu")), None)
        trains = info.supports_autograd and dtype is not None and dtype.is_floating_point
        torch.manual_seed(0)
        samples = list(info.sample_inputs("cpu", dtype, requires_grad=trains)) if dtype else []
        for sample in random.Random(0).sample(samples, min(most_samples, len(samples))):
            recorder = Recorder()
            try:
                with recorder:
                    results = tensors_of(info.op(sample.input, *sample.args, **sample.kwargs))
                    for result in [each for each in results if each.requires_grad][:1]:
                        result.backward(torch.ones_like(result))
            except Exception:  # Some samples need a GPU, or a library that is absent.
                continue
            for op, args, kwargs in recorder.calls:
                tensors = tensors_of((args, kwargs))
                is_dense = all(
                    t.layout == torch.strided and t.numel() <= LARGEST_TENSOR for t in tensors
                )
                key = label(op, (args, kwargs))
                if op in ops and is_dense and key not in calls and counts[op] < 2 * most_samples:
                    calls[key], counts[op] = (op, args, kwargs), counts[op] + 1
    return calls


def placements_to_try(tensors):
    for index, tensor in enumerate(tensors):
        partial = [Partial()] if tensor.is_floating_point() and tensor.isfinite().all() else []
        for placement in [*map(Shard, range(tensor.ndim)), *partial]:
            yield [placement if i == index else Replicate() for i in range(len(tensors))]


def distributed(tensor, placement, device_mesh):
    if not placement.is_partial():
        return distribute_tensor(tensor.contiguous(), device_mesh, [placement], src_data_rank=None)
    return DTensor.from_local(tensor * (2, -1)[dist.get_rank()], device_mesh, [placement])


def check_calls(calls):
    """What went wrong, and the ops that gave a cut result."""
    spmd.torch.register_with_dtensor()
    (_, device_mesh), wrong, cut = meshes(x=2), [], set()
    for key, (name, args, kwargs) in calls.items():
        _, packet, overload = name.split(".")
        op = getattr(getattr(torch.ops.aten, packet), overload)
        expected = tensors_of(op(*args, **kwargs))
        for placements in placements_to_try(tensors_of((args, kwargs))):
            supply = iter(placements)
            given = pytree.tree_map_only(
                torch.Tensor,
                lambda t, s=supply: distributed(t, next(s), device_mesh),
                (args, kwargs),
            )
            try:
                results = tensors_of(op(*given[0], **given[1]))
                if not all(result.placements[0].is_replicate() for result in results):
                    cut.add(name)
                whole = [result.full_tensor() for result in results]
                torch.testing.assert_close(whole, expected, rtol=1e-4, atol=1e-5, equal_nan=True)
            except Exception as error:
                wrong.append(f"{key} as {placements}: {' '.join(str(error).split())[:300]}")
    return wrong, cut


def check(ops, infos, most_samples):
    """The ops that ran, what went wrong, and the ops that gave a cut result."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        calls = recorded_calls(set(ops), infos, most_samples)
    named = {key: (str(op), args, kwargs) for key, (op, args, kwargs) in calls.items()}
    (wrong, cut), (also_wrong, _) = launch(2, check_calls, named)
    return {name for name, _, _ in named.values()}, sorted({*wrong, *also_wrong}), cut


if __name__ == "__main__":
    added = spmd.torch.register_with_dtensor()
    ran, wrong, cut = check(added, op_db, int(sys.argv[1]) if sys.argv[1:] else 4)
    print(*wrong, sep="\n")
    print("Not reached:", *sorted(set(map(str, added)) - ran))
    print(json.dumps({"added": len(added), "ran": len(ran), "cut": len(cut), "wrong": len(wrong)}))
    sys.exit(bool(wrong) or len(ran) < len(added))
