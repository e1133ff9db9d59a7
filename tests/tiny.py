"""Tiny models of real architectures, with random weights."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import agentfault as af

COMMON = {
    "vocab_size": 257,
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "initializer_range": 0.15,
    "bos_token_id": 256,
    "eos_token_id": 256,
    "pad_token_id": None,
}
HYBRID = {"model_type": "granitemoehybrid", "shared_intermediate_size": 80, "position_embedding_type": "rope"}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
DELTA = {
    "head_dim": 16,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}

DENSE = {
    "granite": HYBRID | {"layer_types": ["attention"] * 4, "num_local_experts": 0, "tie_word_embeddings": True},
    "granite-4.1": {"model_type": "granite", "residual_multiplier": 0.5, "attention_multiplier": 0.2},
    "llama": {"model_type": "llama"},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
    "gpt2": {"model_type": "gpt2", "num_key_value_heads": 4},
}
OTHERS = {
    "qwen3_5": {"model_type": "qwen3_5_text"} | DELTA,
    "qwen3_5_moe": {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 32} | DELTA | EXPERTS,
    "mamba": HYBRID | MAMBA | {"layer_types": ["mamba", "attention"] * 2, "num_local_experts": 0},
    "granite-moe": HYBRID | {"layer_types": ["attention"] * 4, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"model_type": "qwen3_moe"} | EXPERTS,
}
FAMILIES = DENSE | OTHERS


def tiny_tokenizer():
    vocabulary = {letter: at for at, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>")


def tiny_module(family="granite", dtype="bfloat16", seed=0, **config):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        config = AutoConfig.for_model(**COMMON | FAMILIES[family] | config)
        return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()


def tiny_model(family="granite", dtype="bfloat16", seed=0, **keywords):
    return af.load_model(tiny_module(family, dtype, seed), tokenizer=tiny_tokenizer(), **keywords)


def save_tiny(folder, family="granite"):
    tiny_module(family).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
