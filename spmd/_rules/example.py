"""The example call on which a rule is checked."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from spmd import _core
from spmd._core import Inference, ProcessMesh
from spmd._runtime.arrays import NUMPY, Arrays, is_exact
from spmd._runtime.call import Call, as_list

_TOLERANCES = {"float64": 1e-7, "complex128": 1e-7, "float32": 2e-4, "complex64": 2e-4}
_LOW_PRECISION_TOLERANCE = 5e-2


def _scale(array: np.ndarray) -> float:
    """Rounding errors are relative to an output's largest value, not to each element."""
    if array.dtype == object:  # None, for a placeholder.
        return 0
    return max(float(np.abs(array[np.isfinite(array)].astype(complex)).max(initial=0)), 0.1)


def _mismatch(actual: np.ndarray, expected: np.ndarray, dtype: str, scale: float) -> str | None:
    if actual.shape != expected.shape:
        return f"has shape {list(actual.shape)}, not {list(expected.shape)}"
    tolerance = 0 if is_exact(dtype) else _TOLERANCES.get(dtype, _LOW_PRECISION_TOLERANCE)
    agrees = actual == expected
    if tolerance and not agrees.all():
        agrees = np.isclose(actual, expected, tolerance, tolerance * scale, equal_nan=True)
    if agrees.all():
        return None
    at = tuple(np.argwhere(np.atleast_1d(~agrees))[0][: actual.ndim].tolist())
    return f"has {actual[at]} at {list(at)}, not {expected[at]}"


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
        self.expected = [self.whole(result) for result in results]
        self.scales = [_scale(whole) for whole in self.expected]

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

    def compare(
        self, index: int, actual: np.ndarray, expected: np.ndarray, dtype: str
    ) -> str | None:
        return _mismatch(actual, expected, dtype, self.scales[index])
