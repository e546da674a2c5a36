"""Tiny causal models of many architectures, with random weights."""

import functools

_TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.3}
_LLAMA = {"intermediate_size": 32, "num_key_value_heads": 2}
_HEADS = {**_LLAMA, "head_dim": 8}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "rope_theta": 1e4}
_MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
_DELTA = {
    **_HEADS,
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2}
_NEXT = {**_DELTA, **_EXPERTS, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
_MIXED = {"layer_types": ["linear_attention", "full_attention"]}

# By transformers' model type. What follows a slash tells two of one type apart.
SETTINGS = {
    "gpt2": {},
    "llama": _LLAMA,
    "mistral": {**_LLAMA, "sliding_window": 44},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 44},
    "phi3": {**_LLAMA, "original_max_position_embeddings": 44, "rope_parameters": _LONGROPE},
    "gpt_neox": {"intermediate_size": 32},
    "gemma2": {**_HEADS, "sliding_window": 44},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32, "init_std": 0.3},
    "mixtral": {**_LLAMA, "num_local_experts": 2},
    "bloom": {},
    "mpt": {},
    "falcon": {"alibi": True},
    "lfm2": {**_LLAMA, "layer_types": ["conv", "full_attention"]},
    "mamba": {},
    "falcon_mamba": {},
    "mamba2": {"num_heads": 4, "head_dim": 16, "state_size": 8, "n_groups": 1, "chunk_size": 16},
    "rwkv": {},
    "xlstm": {"hidden_size": 128, "num_heads": 2, "num_blocks": 2, "chunk_size": 16},
    "recurrent_gemma": {**_LLAMA, "num_hidden_layers": 3, "lru_width": 32, "attention_window_size": 44},
    "jamba": {**_LLAMA, **_EXPERTS, "attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {**_LLAMA, **_MAMBA2, "attn_layer_indices": [1]},
    "falcon_h1": {**_LLAMA, **_MAMBA2, "mamba_d_ssm": 64},
    "granitemoehybrid": {
        **_LLAMA,
        **_MAMBA2,
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 2,
        "shared_intermediate_size": 32,
    },
    "zamba2": {
        "layers_block_type": ["mamba", "hybrid"],
        "mamba_d_state": 8,
        "n_mamba_heads": 4,
        "chunk_size": 16,
    },
    "nemotron_h": {
        **_HEADS,
        "layers_block_type": ["mamba", "attention"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 1,
        "chunk_size": 16,
    },
    "qwen3_next": {**_NEXT, **_MIXED},
    "qwen3_next/linear": {**_NEXT, "layer_types": ["linear_attention"] * 2},
    "qwen3_5_text": {**_DELTA, **_MIXED},
    "olmo_hybrid": {**_DELTA, **_MIXED},
    "minimax": {**_HEADS, **_MIXED, "num_local_experts": 2, "block_size": 16},
}


def build(kind, vocab_size=64, **changes):
    import torch
    import transformers

    torch.manual_seed(0)
    ends = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    settings = {**ends, **_TINY, **SETTINGS[kind], **changes}
    config = transformers.AutoConfig.for_model(kind.partition("/")[0], vocab_size=vocab_size, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


tiny = functools.cache(build)


def plain_score(model, row):
    """The definition: one sequence, every logit."""
    import torch

    with torch.inference_mode():
        logs = model(torch.tensor([row.tokens[:-1]]), use_cache=False).logits[0].double().log_softmax(-1)
    return sum(float(logs[i - 1, row.tokens[i]]) for i in range(row.start, len(row.tokens)))
