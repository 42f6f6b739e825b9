"""The example call on which a rule is checked."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from spmd import _core
from spmd._core import Inference, ProcessMesh
from spmd._rules.compare import HALF_SPACINGS, Expected
from spmd._runtime.arrays import NUMPY, Arrays, is_exact
from spmd._runtime.call import Call, as_list


def describe(inputs: Sequence[object], outputs: Sequence[object]) -> str:
    return f"{', '.join(map(str, inputs))} -> {', '.join(map(str, outputs))}"


def _library_of(values: Sequence[Any]) -> Arrays:
    torch = sys.modules.get("torch")
    if torch and any(isinstance(value, torch.Tensor) for value in values):
        from spmd._runtime.torch_arrays import TorchArrays  # PyTorch is loaded already.

        return TorchArrays()
    return NUMPY


class Example:
    """A call on whole arrays, and the results that every strategy must give."""

    def __init__(self, op: str, call: Call) -> None:
        self.op, self.call, self.rng = op, call, np.random.default_rng(0)
        arguments = call.leaves()
        self.xp = _library_of(arguments)
        results = as_list(call.mapped(self.copy).run())
        self.xp = _library_of([*arguments, *results])
        self.results = [self.whole(result) for result in results]

    @functools.cached_property
    def precise(self) -> Example | None:
        """The same example in f64, if it is in half precision and the kernel takes that."""

        def dtype(value: Any) -> str | None:
            return self.xp.spec_of(value)._long_dtype if self.xp.is_array(value) else None

        def widen(value: Any) -> Any:
            is_narrow = dtype(value) in (*HALF_SPACINGS, "float32")
            return self.xp.convert(value, "float64") if is_narrow else value

        if not any(dtype(value) in HALF_SPACINGS for value in self.call.leaves()):
            return None
        try:
            precise = Example(self.op, self.call.mapped(widen))
        except Exception:
            return None
        is_alike = [a.shape for a in precise.results] == [a.shape for a in self.results]
        return precise if is_alike else None

    @functools.cached_property
    def expected(self) -> list[Expected]:
        if self.precise is None:
            return list(map(Expected, self.results))
        return list(map(Expected, self.results, self.precise.results))

    def shuffled(self) -> Example:
        """The same example with its floats in another order."""

        def shuffle(value: Any) -> Any:
            if not self.xp.is_array(value) or is_exact(self.xp.spec_of(value)._long_dtype):
                return value
            flat = value.reshape(-1)
            return flat[self.rng.permutation(len(flat))].reshape(value.shape)

        return Example(self.op, self.call.mapped(shuffle))

    def copy(self, value: Any) -> Any:
        """Keeps a kernel that writes to its arguments from changing the example."""
        return self.xp.copy(value) if self.xp.is_array(value) else value

    def whole(self, result: Any) -> np.ndarray:
        return self.xp.to_numpy(result) if self.xp.is_array(result) else np.asarray(result)

    def typed(self, call: Call, mesh: ProcessMesh) -> Call:
        def to_spec(value: Any) -> Any:
            return self.xp.spec_of(value)._placed(mesh, None) if self.xp.is_array(value) else value

        return call.mapped(to_spec)

    def inferences(self, mesh: ProcessMesh) -> list[Inference]:
        call = self.typed(self.call, mesh)
        return _core.all_inferences(self.op, *call.args, mesh=mesh, **call.kwargs)
