"""Small random models that together use every op."""

from dataclasses import replace

import numpy as np
from helpers.kernels.small import CONFIG, VOCAB

from qspec_llm.checkpoint.random_weights import RandomWeights
from qspec_llm.core.rows import Segment
from qspec_llm.models import build_program

EXPERTS = {"num_experts": 5, "moe_intermediate_size": 32}
MODELS = {
    "recurrent": EXPERTS
    | {
        "model_type": "qwen3_5_moe",
        "full_attention_interval": 2,
        "num_hidden_layers": 3,
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 24,
        "linear_value_head_dim": 72,
        "num_experts_per_tok": 2,
        "shared_expert_intermediate_size": 32,
    },
    "shared caches": EXPERTS
    | {
        "model_type": "gemma4",
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "sliding_window": 19,
        "num_key_value_heads": 2,
        "num_global_key_value_heads": 1,
        "head_dim": 16,
        "global_head_dim": 272,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": VOCAB,
        "enable_moe_block": True,
        "top_k_experts": 3,
        "final_logit_softcapping": 2.0,
    },
}
CPU_MODELS = {
    "sinks": {
        "model_type": "gpt_oss",
        "head_dim": 16,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "sliding_window": 19,
        "num_local_experts": 3,
        "num_experts_per_tok": 3,
    },
    "convolutions": EXPERTS
    | {
        "model_type": "lfm2_moe",
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "head_dim": 32,
        "num_dense_layers": 1,
        "num_experts_per_tok": 2,
        "conv_bias": True,
    },
    "gated heads": {
        "model_type": "lfm3",
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "conv", "full_attention"],
        "head_dim": 48,
        "sliding_window": 19,
    },
    "streams": MODELS["recurrent"]
    | {
        "model_type": "qwen4_moe",
        "partial_rotary_factor": 0.25,
        "hc_count": 3,
        "hc_lowrank": 32,
        "indexer_n_heads": 7,
        "indexer_head_dim": 16,
        "indexer_budget": 20,
        "ple_layer_ids": [1],
        "ngram_vocab_size_base": 500,
        "eos_token_id": 1,
        "output_gate_type": "sigmoid",
    },
}
"""The CUDA back end lacks their ops."""
TOKENS = np.random.default_rng(0).integers(VOCAB, size=80).tolist()


class Varied(RandomWeights):
    def vector(self, name, length):
        values = np.random.default_rng(length).uniform(0.2, 0.7, length).astype(np.float32)
        return values - 4 if name.endswith("A_log") else values


def model(name):
    program = build_program(CONFIG | MODELS[name])
    return program, Varied(VOCAB, program.delicate_matrices())


def rows(start, end, sequence=0, tokens=TOKENS, **options):
    pages = range(5 * sequence, 5 * sequence + 5)
    options = {"outputs": end - start, "state": sequence, "preceding": tokens[:start]} | options
    return Segment(tokens[start:end], start, pages, **options)


RECURRENT = {
    "num_hidden_layers": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_value_head_dim": 16,
    "mtp_num_hidden_layers": 1,
}
SMALLEST = {
    "recurrent": MODELS["recurrent"] | RECURRENT,
    "dense recurrent": MODELS["recurrent"]
    | RECURRENT
    | {"model_type": "qwen3_5", "num_experts": None},
    "shared caches": MODELS["shared caches"]
    | {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "full_attention"],
        "num_kv_shared_layers": 1,
        "sliding_window": 3,
        "global_head_dim": 48,
        "num_experts": 3,
        "top_k_experts": 2,
    },
    "scaled": {
        "model_type": "granitemoe",
        "num_hidden_layers": 1,
        "num_local_experts": 2,
        "num_experts_per_tok": 1,
        "attention_bias": True,
        "attention_multiplier": 0.1,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.3,
        "logits_scaling": 2.0,
    },
    "not rotated": {"model_type": "smollm3", "num_hidden_layers": 1, "no_rope_layers": [0]},
}


class Scaled(Varied):
    """Each matrix has input scales of its own, so an expert must find its own."""

    def matrix(self, name, shape):
        found = super().matrix(name, shape)
        if found.input_scale is None:
            return found
        seed = sum(name.rsplit(".", 1)[0].encode())  # Gate and up keep theirs in common.
        scale = np.random.default_rng(seed).uniform(0.5, 2, shape[1]).astype(np.float32)
        return replace(found, input_scale=scale)


def smallest_model(name, cache_bits=16):
    """These are small enough for Triton's interpreter."""
    program = build_program(CONFIG | SMALLEST[name]).with_cache_bits(cache_bits)
    return program, Scaled(VOCAB, program.delicate_matrices())
