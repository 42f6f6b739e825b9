from __future__ import annotations

from typing import Any

from spmd._core import Collective, DistTensorSpec, Inference

Specs = list[DistTensorSpec]


class Strategy(tuple[Specs, Specs]):
    """One way to run an op: the pair (inputs, outputs), with all the members of an `Inference`.

    It compares and pickles as the plain pair.
    """

    _inference: Inference

    def __new__(cls, inference: Inference) -> Strategy:
        strategy = super().__new__(cls, (inference.inputs, inference.outputs))
        strategy._inference = inference
        return strategy

    @property
    def inputs(self) -> Specs:
        return self[0]

    @property
    def outputs(self) -> Specs:
        return self[1]

    @property
    def collectives(self) -> list[Collective]:
        """Those inside the op."""
        return self._inference.collectives

    @property
    def kernel(self) -> str | None:
        """None if the op's stock kernel, run on each shard with `local_attrs`, is right."""
        return self._inference.kernel

    @property
    def flops(self) -> float | None:
        """Those of its products, on the busiest rank. None if a size is unknown."""
        return self._inference.flops

    @property
    def unread_inputs(self) -> list[int]:
        """The positions of the inputs whose values the op does not read, and which never move."""
        return self._inference.unread_inputs

    def local_attrs(self, rank: int) -> dict[int | str, Any]:
        return self._inference.local_attrs(rank)

    def backward(self) -> Inference:
        """How the outputs' gradients are laid out and give the inputs'."""
        return self._inference.backward()

    def __copy__(self) -> Strategy:
        return Strategy(self._inference)

    def __deepcopy__(self, memo: object) -> Strategy:
        return Strategy(self._inference)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (list(self),)


def inference_of(strategy: Strategy) -> Inference:
    return strategy._inference
