"""Small Hugging Face models, with sizes that the test meshes do not divide."""

import torch
import transformers as hf

BATCH, SEQ, VOCAB = 3, 7, 51
DECODER = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ENCODER = {
    "hidden_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 3,
    "intermediate_size": 34,
}

MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(
            vocab_size=VOCAB, n_embd=24, n_layer=1, n_head=4, bos_token_id=1, eos_token_id=2
        )
    ),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(vocab_size=VOCAB, **ENCODER)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)),
    "qwen3": lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER, head_dim=8)),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, num_local_experts=5)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            vocab_size=VOCAB,
            d_model=20,
            d_kv=6,
            d_ff=22,
            num_layers=1,
            num_heads=3,
            decoder_start_token_id=0,
        )
    ),
    "vit": lambda: hf.ViTForImageClassification(
        hf.ViTConfig(image_size=32, patch_size=16, num_labels=5, **ENCODER)
    ),
    "resnet": lambda: hf.ResNetForImageClassification(
        hf.ResNetConfig(embedding_size=6, hidden_sizes=[12, 20], depths=[1, 1], num_labels=5)
    ),
    "mamba2": lambda: hf.Mamba2ForCausalLM(
        hf.Mamba2Config(
            vocab_size=VOCAB,
            hidden_size=16,
            num_hidden_layers=1,
            num_heads=4,
            head_dim=8,
            state_size=6,
            n_groups=2,
            chunk_size=4,
        )
    ),
    "bamba": lambda: hf.BambaForCausalLM(
        hf.BambaConfig(
            **{**DECODER, "num_hidden_layers": 2},
            attn_layer_indices=[1],
            mamba_n_heads=4,
            mamba_d_head=16,
            mamba_d_state=6,
            mamba_chunk_size=4,
        )
    ),
}


def inputs_for(model):
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(BATCH, 3, 32, 32), "labels": torch.tensor([1, 4, 0])}
    ids = torch.randint(VOCAB, (BATCH, SEQ))
    labels = ids.clone()
    labels[0, 2:5] = -100
    cache = {} if isinstance(model, hf.BertForMaskedLM) else {"use_cache": False}
    return {"input_ids": ids, "labels": labels, **cache}


def build(name):
    torch.manual_seed(0)
    model = MODELS[name]().eval()
    with torch.no_grad():  # Zero biases and tiny weights would hide mistakes.
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model, inputs_for(model)
