"""Models whose attention capture must recognise, and the checks that two gloo processes run."""

import copy
import functools
import warnings

import torch
import transformers as hf
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import spmd
from support.architectures import DECODER, ENCODER, VOCAB
from support.distributed import assert_same, assert_same_state, meshes

BATCH, SEQ = 4, 37  # No other dim has the sequence's size, or that of a rank's part of it.
TWO_KINDS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)),
    "mistral": lambda: hf.MistralForCausalLM(hf.MistralConfig(**DECODER, sliding_window=5)),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, num_local_experts=4)),
    "gemma3": lambda: hf.Gemma3ForCausalLM(
        hf.Gemma3TextConfig(
            **DECODER | TWO_KINDS | {"num_key_value_heads": 1}, head_dim=8, sliding_window=5
        )
    ),
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(
            vocab_size=VOCAB, n_embd=24, n_layer=1, n_head=4, bos_token_id=1, eos_token_id=2
        )
    ),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(vocab_size=VOCAB, **ENCODER)),
}


def batch_for(model, is_padded):
    """Padded on the left, on the right, not at all, and from end to end."""
    ids = torch.randint(VOCAB, (BATCH, SEQ))
    batch = {"input_ids": ids, "labels": ids}
    if is_padded:
        mask = batch["attention_mask"] = torch.ones_like(ids)
        mask[0, :21] = mask[1, 9:] = mask[3] = 0
    return batch if "MaskedLM" in type(model).__name__ else batch | {"use_cache": False}


def build(name, is_padded):
    torch.manual_seed(0)
    model = MODELS[name]().eval()
    with torch.no_grad():  # Tiny weights would spread attention evenly, and hide a wrong mask.
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model, batch_for(model, is_padded)


@functools.cache
def captured(name, is_padded):
    model, batch = build(name, is_padded)
    return model, batch, spmd.torch.capture(model, (), batch)


def square_tensors(graph, size=SEQ):
    made = (name for node in graph.nodes for name in node.outputs)
    return [name for name in made if graph.spec(name).shape.count(size) > 1]


class Calls(TorchDispatchMode):
    """The ops that run, and the shapes of their results."""

    def __init__(self):
        super().__init__()
        self.attentions, self.shapes = [], set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.shapes |= {tuple(t.shape) for t in pytree.tree_leaves(result) if torch.is_tensor(t)}
        if op is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
            names = (argument.name for argument in op._schema.arguments)
            self.attentions.append(dict(zip(names, args, strict=False)) | (kwargs or {}))
        return result


def assert_trains_like_one_process(model, plan, batch):
    plain = copy.deepcopy(model)
    parallel = spmd.torch.parallelize(model, plan, meshes(d=2)[1])
    results = [module(**batch) for module in (parallel, plain)]
    for result in results:
        result.loss.backward()
    for output in ("loss", "logits"):
        assert_same(output, *(result[output] for result in results))
    assert_same_state(parallel, plain)


def trains_like_one_process(name, is_padded):
    (model, batch, graph), (mesh, _) = captured(name, is_padded), meshes(d=2)
    attentions = [node.name for node in graph.nodes if node.op.endswith("attention")]
    assert attentions and square_tensors(graph) == []
    for layout in ("[d, _, _, _]", "[_, d, _, _]", "[_, _, d, _]"):
        plan = spmd.propagate(graph, mesh, dict.fromkeys(attentions, layout), training=True)
        assert_trains_like_one_process(model, plan, batch)


def causal_grouped_attention_is_one_stock_call(is_padded):
    (model, batch, graph), (mesh, devices) = captured("llama", is_padded), meshes(d=2)
    plan = spmd.propagate(graph, mesh, {"input_ids": "[d, _]"}, training=True)
    parallel = spmd.torch.parallelize(model, plan, devices)

    with Calls() as calls:
        parallel(**batch).loss.backward()

    [call] = calls.attentions
    assert call["is_causal"] and (call["query"].shape[1], call["key"].shape[1]) == (4, 2)
    assert (call.get("attn_mask") is not None) == is_padded
    assert not [shape for shape in calls.shapes if shape.count(SEQ) > 1]


def checkpointed_layers_are_recomputed(is_reentrant):
    model, batch = build("mistral", True)
    with warnings.catch_warnings():  # Later releases have another name for it.
        warnings.simplefilter("ignore", FutureWarning)
        model.train().gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    graph = spmd.torch.capture(model, (), batch)
    plan = spmd.propagate(graph, meshes(d=2)[0], {"input_ids": "[d, _]"}, training=True)

    assert plan.recomputed == ["model.layers.0"] and square_tensors(graph) == []
    assert_trains_like_one_process(model, plan, batch)


CASES = [(name, True) for name in ("llama", "mistral", "gemma3", "gpt2", "bert")] + [
    ("llama", False)
]
CHECKS = {
    f"{name}-{'padded' if is_padded else 'full'}": functools.partial(
        trains_like_one_process, name, is_padded
    )
    for name, is_padded in CASES
}
CHECKS["stock-full"] = functools.partial(causal_grouped_attention_is_one_stock_call, False)
CHECKS["stock-padded"] = functools.partial(causal_grouped_attention_is_one_stock_call, True)
CHECKS["checkpoint"] = functools.partial(checkpointed_layers_are_recomputed, False)
CHECKS["checkpoint-reentrant"] = functools.partial(checkpointed_layers_are_recomputed, True)
