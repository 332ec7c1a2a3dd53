"""The settings of a tiny transformers model for each family, with all of its features on."""

import numpy as np
from helpers import tiny

ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 64}
YARN = {"factor": 4.0, ORIGINAL: 512}
LONG = {
    "short_factor": np.linspace(1, 2, 12).tolist(),
    "long_factor": np.linspace(1.5, 30, 12).tolist(),
}
GRANITE = {
    "embedding_multiplier": 1.5,
    "attention_multiplier": 0.3,
    "residual_multiplier": 0.7,
    "logits_scaling": 0.8,
    "tie_word_embeddings": True,
}
GRANITE4 = GRANITE | {
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "shared_intermediate_size": 96,
}
MINISTRAL3 = {
    "head_dim": 64,
    "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "llama_4_scaling_beta": 0.1}
    | {"mscale": 1.0, "mscale_all_dim": 1.0, "factor": 64.0, ORIGINAL: 32},
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
GEMMA = {
    "head_dim": 32,
    "sliding_window": 21,
    "layer_types": ["sliding_attention", "full_attention"],
    "final_logit_softcapping": 3.0,
}
GEMMA4_LARGE = GEMMA | {
    "global_head_dim": 512,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
}
LFM = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
LFM3 = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "conv", "full_attention"],
    "head_dim": 64,
    "sliding_window": 21,
}
FAMILIES = {
    "llama": ("llama", {}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-3.2": (
        "llama",
        {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "llama3", **LLAMA3}},
    ),
    "mistral": ("mistral", {"sliding_window": 21, "head_dim": 64}),
    "qwen2": ("qwen2", {"sliding_window": 21}),
    "qwen2-window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 64, "tie_word_embeddings": True}),
    "phi3": ("phi3", {"sliding_window": 33, "hidden_size": 192, "num_attention_heads": 2}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "smollm3-window": (
        "smollm3",
        {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 21},
    ),
    "granite": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granitemoe": ("granitemoe", GRANITE | {"num_local_experts": 6, "intermediate_size": 64}),
    "granite4": ("granitemoehybrid", GRANITE4 | {"position_embedding_type": "rope"}),
    "granite4-nope": ("granitemoehybrid", GRANITE4),
    "ministral3": ("ministral3", MINISTRAL3),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "head_dim": 64}),
    "qwen3_moe-mixed": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0]}),
    "qwen3_5": ("qwen3_5_text", tiny.QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        tiny.QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 96},
    ),
    "qwen4": ("qwen4_text", tiny.QWEN4 | {"attention_bias": True, "indexer_compress_ratio": 8}),
    "qwen4_moe": (
        "qwen4_moe_text",
        tiny.QWEN4 | tiny.NGRAMS | EXPERTS | {"shared_expert_intermediate_size": 96},
    ),
    "gemma3": (
        "gemma3_text",
        GEMMA | {"query_pre_attn_scalar": 20, "rope_scaling": {"rope_type": "linear", "factor": 8}},
    ),
    "gemma4-small": ("gemma4_text", tiny.GEMMA4_SMALL),
    "gemma4-experts": (
        "gemma4_text",
        GEMMA4_LARGE
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 64},
    ),
    "gemma4_unified": ("gemma4_unified_text", GEMMA4_LARGE),
    "gpt_oss": (
        "gpt_oss",
        {"head_dim": 32, "sliding_window": 21, "num_local_experts": 6, "num_experts_per_tok": 2}
        | {
            "intermediate_size": 64,
            "rope_parameters": YARN | {"rope_type": "yarn", "truncate": False},
        },
    ),
    "lfm2": ("lfm2", LFM | {"block_multiple_of": 32, "block_ffn_dim_multiplier": 1.1}),
    "lfm2-biases": ("lfm2", LFM | {"conv_bias": True, "block_auto_adjust_ff_dim": False}),
    "lfm2_moe": ("lfm2_moe", LFM | EXPERTS | {"num_dense_layers": 1}),
    "lfm2_moe-plain": (
        "lfm2_moe",
        LFM
        | EXPERTS
        | {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 0.7},
    ),
    "lfm3": ("lfm3", LFM3),
    "lfm3-plain": (
        "lfm3",
        LFM3
        | {"use_sandwich_norm": False, "use_attention_gate": False}
        | {"attention_bias": True, "conv_bias": True},
    ),
    "phi4-mini": (
        "phi3",
        {
            ORIGINAL: 64,
            "rope_parameters": {"rope_type": "longrope", "partial_rotary_factor": 0.75, **LONG},
        },
    ),
}
