"""The kernels that users give to `register_rule`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from spmd._core import ShardingError
from spmd._runtime.call import Local
from spmd._runtime.kernels.registry import KERNELS, Kernel


def _kernel_name(op: str) -> str:
    """What `SignatureBuilder.build` calls the kernel of a rule written in Python."""
    return f"custom:{op}"


def register(
    op: str, unsharded: Callable[..., Any] | None, sharded: Callable[..., Any] | None
) -> None:
    """Replaces any kernels that a user gave `op` before."""

    def run(local: Local) -> Any:
        call = local.placed()
        if sharded:
            return sharded(local.shard, *call.args, **call.kwargs)
        if local.op.local_attrs(local.rank):  # The rule tells the op's own kernel what it needs.
            return call.run()
        raise ShardingError(
            f"{op} is cut along a stat or lookup factor, which its own kernel cannot "
            "run. Give register_rule a sharded_kernel, or make the factor whole."
        )

    KERNELS[_kernel_name(op)] = Kernel(run, is_reshaped=False, unsharded=unsharded)


def unsharded_kernel(op: str) -> Callable[..., Any] | None:
    kernel = KERNELS.get(_kernel_name(op))
    return kernel.unsharded if kernel else None
