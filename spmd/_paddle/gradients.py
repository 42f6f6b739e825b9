"""The ops for which Paddle registers its gradient rule as `infer_backward`.

Each takes the tensors of its backward kernel, in an order of its own. A form maps them onto
`infer_gradient`, and picks from its answer what Paddle's lists.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from spmd._core import DistTensorSpec, ShardingError, SpmdRule, TensorDistAttr

Tensors = dict[str, Any]


def _replicated(like: Any, shape: list[int] | None = None) -> Any:
    if isinstance(like, list):
        return [_replicated(each) for each in like]
    if not isinstance(like, DistTensorSpec):
        return like
    spec = DistTensorSpec(like.shape if shape is None else shape)
    spec.process_mesh = like.process_mesh
    return spec


@dataclass(frozen=True)
class Form:
    """Each text lists tensors by name. `x[]` is a list of them, and `x?` may be None."""

    takes: str  # Paddle's arguments, before the attrs.
    inputs: str  # The op's own inputs.
    gives: str  # The inputs whose gradients Paddle lists.
    # For each of the op's outputs, its gradient or its saved value: both have the output's cuts.
    outputs: str = "out_grad"
    follows: str | None = None  # Those whose cuts count, if not all.
    unlisted: str = ""  # Those that Paddle takes, but leaves out of its answer.
    # Makes the inputs that backward lacks. It may add to the attrs that go by keyword.
    complete: Callable[[Tensors, list[Any], dict[str, Any]], Tensors] | None = None

    def answer(
        self, rule: SpmdRule, args: list[Any], keywords: dict[str, Any]
    ) -> tuple[list[Any], list[Any]]:
        takes, inputs = self.takes.split(), self.inputs.split()
        tensors, attrs = self._sorted(rule, args, takes)
        if self.follows is not None:
            follows = self.follows.split()
            tensors = {k: v if k in follows else _replicated(v) for k, v in tensors.items()}
        if self.complete:
            tensors |= self.complete(tensors, attrs, keywords)
        operands = inputs + self.outputs.split()
        needed, gradients = rule.infer_gradient(*map(tensors.get, operands), *attrs, **keywords)
        layouts = dict(zip(operands, needed, strict=True))
        for name in takes:
            if f"{name}_grad" in layouts:  # A saved output is cut as its gradient is.
                layouts[name] = TensorDistAttr(layouts[f"{name}_grad"])
            if name not in inputs and name in layouts and not name.endswith("_grad"):
                layouts[name]._clean_partial_status()
        listed = [layouts[name] for name in takes if name not in self.unlisted.split()]
        return listed, [gradients[inputs.index(name)] for name in self.gives.split()]

    def _sorted(
        self, rule: SpmdRule, args: list[Any], takes: list[str]
    ) -> tuple[Tensors, list[Any]]:
        def is_tensor(name: str, value: Any) -> bool:
            if name.endswith("[]"):
                return isinstance(value, list) and all(is_tensor("", each) for each in value)
            return isinstance(value, DistTensorSpec) or (value is None and name.endswith("?"))

        if len(args) < len(takes) or not all(map(is_tensor, takes, args)):
            raise ShardingError(
                f"{rule.name}: given Paddle's specs, infer_backward is the gradient rule, as in "
                f"Paddle. It takes ({', '.join(takes)}) and then the attrs, but got {args}. For "
                "reverse inference, pass spmd's specs."
            )
        return dict(zip(takes, args, strict=False)), args[len(takes) :]


def _expanded(tensors: Tensors, attrs: list[Any], keywords: dict[str, Any]) -> Tensors:
    return {"y": _replicated(tensors["out_grad"])}


def _smoothed(tensors: Tensors, attrs: list[Any], keywords: dict[str, Any]) -> Tensors:
    """The gradient is scaled element by element, as the label is where there is a prior."""
    out_grad = tensors["out_grad"]
    return {"label": _replicated(out_grad), "prior": _replicated(out_grad, out_grad.shape[-1:])}


def _dispatched(tensors: Tensors, attrs: list[Any], keywords: dict[str, Any]) -> Tensors:
    """The shapes of x and the logits follow from the tokens, the slots and the capacity."""
    weights, y_grad = tensors["combine_weights"], tensors["y_grad"]
    given = dict(zip(("k", "capacity", "use_pad"), attrs, strict=False)) | keywords
    capacity = given.get("capacity")
    if weights.ndim != 2 or y_grad.ndim != 2 or not isinstance(capacity, int) or capacity < 1:
        raise ShardingError(
            "moe_gate_dispatch: combine_weights and y_grad must have 2 dims and capacity be a "
            f"positive int, got {weights}, {y_grad} and {capacity!r}."
        )
    (tokens, _), (slots, features) = weights.shape, y_grad.shape
    experts = slots // capacity if given.get("use_pad", True) and slots >= 0 else -1
    return {
        "x": _replicated(y_grad, [tokens, features]),
        "gate_logits": _replicated(y_grad, [tokens, experts]),
    }


_UNARY = Form("x out_grad", "x", "x")
_CONVOLUTION = Form("x filter out_grad", "x filter", "x filter")
_WITH_INDICES = Form("x indices out_grad", "x", "x", outputs="out_grad indices")
_EXPAND_AS = Form("x out_grad", "x y", "x", follows="out_grad", complete=_expanded)

FORMS = {
    "argsort": Form(
        "indices x out_grad", "x", "x", outputs="out_grad indices", follows="indices x"
    ),
    "bmm": Form("x y out_grad", "x y", "x y"),
    "c_embedding": Form("weight x out_grad", "weight x", "weight"),
    "conv2d_transpose": _CONVOLUTION,
    "conv3d": _CONVOLUTION,
    "cummax": _WITH_INDICES,
    "cummin": _WITH_INDICES,
    "depthwise_conv2d": _CONVOLUTION,
    "einsum": Form(
        "x[] inner_cache[] out_grad", "x[]", "x[]", follows="x[]", unlisted="inner_cache[]"
    ),
    "expand_as": _EXPAND_AS,
    "expand_as_v2": _EXPAND_AS,
    "gelu": Form("x out_grad", "x", "x", follows="out_grad"),
    "index_put": Form("x indices[] value out_grad", "x indices[] value", "x value", follows="x"),
    "index_select": Form("x index out_grad", "x index", "x", follows="x index"),
    "instance_norm": Form(
        "x scale? bias? saved_mean saved_variance y_grad",
        "x scale? bias?",
        "x scale? bias?",
        outputs="y_grad saved_mean saved_variance",
        follows="x",
        unlisted="bias?",
    ),
    "label_smooth": Form("out_grad", "label prior", "label", complete=_smoothed),
    "mean_all": _UNARY,
    "moe_combine": Form(
        "x combine_weights scatter_index out_grad",
        "x combine_weights scatter_index",
        "x combine_weights scatter_index",
    ),
    "moe_gate_dispatch": Form(
        "combine_weights scatter_index expert_id y_grad combine_weights_grad",
        "x gate_logits corr_bias",
        "x gate_logits",
        outputs="y_grad combine_weights_grad scatter_index expert_offset expert_id",
        complete=_dispatched,
    ),
    "pad": Form("x out_grad", "x", "x", follows="out_grad", unlisted="x"),
    "put_along_axis": Form(
        "x index value out out_grad", "x index value", "x value", follows="out_grad"
    ),
    "roi_align": Form("x boxes boxes_num? out_grad", "x boxes boxes_num?", "x"),
    "roll": _UNARY,
    "strided_slice": _UNARY,
    "take_along_axis": Form("x index out_grad", "x index", "x", follows="out_grad"),
    "topk": _WITH_INDICES,
}
