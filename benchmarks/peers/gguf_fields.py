"""The metadata that llama.cpp needs to run a model of a given shape. RoPE is left unscaled."""

import gguf

from qspec_llm.checkpoint.gguf.qwen4 import HASH_FIELDS
from qspec_llm.core.ops import Attend, DeltaNet, Experts, ShortConv, StoreKV

ARCHITECTURES = {
    **{name: name for name in ("llama", "qwen2", "qwen3", "phi3", "smollm3", "gemma3", "gemma4")},
    "mistral": "llama",
    "granite": "granite",
    "granitemoe": "granitemoe",
    "qwen3_moe": "qwen3moe",
    "qwen3_5": "qwen35",
    "qwen3_5_moe": "qwen35moe",
    "gemma4_unified": "gemma4",
    "ministral3": "mistral3",
    "qwen2_5_vl": "qwen2vl",
    "qwen3_vl": "qwen3vl",
    "qwen4_exp": "qwen4exp",
    "gpt_oss": "gpt-oss",
    "lfm2": "lfm2",
    "lfm2_moe": "lfm2moe",
    "lfm3": "lfm3",
}
DOWN = ("down_proj", ".w2")
MULTIPLIERS = {
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
}


def attentions(program):
    return [op for op in program.ops if isinstance(op, Attend)]


def describe(writer, config, program):
    fields = _common(config, program) | _experts(program) | _recurrence(program)
    if writer.arch.startswith("gemma") or writer.arch in ("phi3", "gpt-oss"):
        fields["attention.sliding_window"] = program.window
    if writer.arch.startswith("gemma"):
        slides = [bool(program.caches[op.cache].window) for op in attentions(program)]
        fields["attention.sliding_window_pattern"] = slides
    if writer.arch == "gemma4":
        fields |= _gemma4(program)
    if writer.arch.startswith("lfm"):
        fields |= _lfm(program)
    if writer.arch.startswith(("qwen35", "qwen4")) or writer.arch.endswith("vl"):
        pairs = len(program.ropes[0].frequencies)
        fields["rope.dimension_sections"] = [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0]
    if writer.arch == "qwen4exp":
        fields |= _qwen4(program)
    for key, value in fields.items():
        kind = (
            gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )
        items = gguf.GGUFValueType.UINT64 if key in HASH_FIELDS.values() else None
        writer.add_key_value(f"{writer.arch}.{key}", value, kind, items)


def _common(config, program):
    last, rope = attentions(program)[-1], program.ropes[0]
    cache, pairs = program.caches[last.cache], len(rope.frequencies)
    downs = [shape[1] for name, shape in program.matrices().items() if name.endswith(DOWN)]
    base = config.get("rope_theta") or config.get("rope_parameters", {}).get("rope_theta", 1e6)
    multipliers = {
        key: float(config[name]) for key, name in MULTIPLIERS.items() if config.get(name)
    }
    return multipliers | {
        "vocab_size": program.vocab,
        "context_length": program.max_positions,
        "embedding_length": program.hidden_size,
        "feed_forward_length": downs[0],
        "block_count": program.layers,
        "attention.head_count": last.heads,
        "attention.head_count_kv": cache.kv_heads,
        "attention.key_length": cache.head_dim,
        "attention.value_length": cache.head_dim,
        "attention.layer_norm_rms_epsilon": program.eps,
        "rope.dimension_count": 2 * pairs,
        "rope.freq_base": float(base),
    }


def _experts(program):
    op = next((op for op in program.ops if isinstance(op, Experts)), None)
    if op is None:
        return {}
    shared = program.matrices().get("model.layers.0.mlp.shared_expert.up_proj", (0, 0))
    return {
        "expert_count": len(op.experts),
        "expert_used_count": op.active,
        "expert_feed_forward_length": op.experts[0][0].outputs[0],
        "expert_shared_feed_forward_length": shared[0],
    }


def _recurrence(program):
    if not program.states:
        return {}
    state = program.states[0]
    mixers = [isinstance(op, DeltaNet) for op in program.ops if isinstance(op, DeltaNet | Attend)]
    return {
        "attention.recurrent_layers": mixers,
        "full_attention_interval": mixers.index(False) + 1,
        "ssm.conv_kernel": state.taps,
        "ssm.state_size": state.key_dim,
        "ssm.group_count": state.key_heads,
        "ssm.time_step_rank": state.value_heads,
        "ssm.inner_size": state.value_heads * state.value_dim,
    }


def _lfm(program):
    mixers = [op for op in program.ops if isinstance(op, Attend | ShortConv)]
    caches = [program.caches[op.cache] if isinstance(op, Attend) else None for op in mixers]
    fields = {
        "attention.head_count_kv": [cache.kv_heads if cache else 0 for cache in caches],
        "shortconv.l_cache": next(op.taps for op in mixers if isinstance(op, ShortConv)),
    }
    if sparse := sum(isinstance(op, Experts) for op in program.ops):
        fields["leading_dense_block_count"] = program.layers - sparse
        fields["expert_gating_func"] = gguf.ExpertGatingFuncType.SIGMOID.value
    if program.window:
        fields["attention.sliding_window"] = program.window
        fields["attention.sliding_window_pattern"] = [bool(c and c.window) for c in caches]
        fields["rope.freq_base_swa"] = 1e4
    return fields


def _qwen4(program):
    (table,), index = program.ngram_tables, attentions(program)[0].indexer
    mixers = [op for op in program.ops if isinstance(op, DeltaNet | Attend)]
    longest, shapes = len(table.multipliers), program.matrices()
    return {key: list(getattr(table, name)) for name, key in HASH_FIELDS.items()} | {
        "hyper_connection.count": program.streams,
        "hyper_connection.low_rank": shapes["model.hyper_connection_mixer.input_mix_weight_up"][1],
        "attention.indexer.head_count": index.heads,
        "attention.indexer.key_length": program.caches[index.cache].head_dim,
        "attention.indexer.top_k": index.budget,
        "attention.compress_ratios": [index.block * isinstance(op, Attend) for op in mixers],
        "embedding_length_per_layer_input": table.width,
        "ple.layers": [int(table.name.split(".")[2])],
        "ple.ngram_size": longest,
        "ple.heads_per_ngram": len(table.sizes) // (longest - 1),
        "ple.conv_kernel": next(op.taps for op in program.ops if isinstance(op, ShortConv)),
        "ple.eos_token_id": table.separator,
    }


def _gemma4(program):
    caches, shapes = [program.caches[op.cache] for op in attentions(program)], program.matrices()
    stores = [op for op in program.ops if isinstance(op, StoreKV)]
    layers = [f"model.layers.{layer}." for layer in range(program.layers)]
    return {
        "feed_forward_length": [shapes[f"{at}mlp.up_proj"][0] for at in layers],
        "embedding_length_per_layer_input": shapes.get(f"{layers[0]}per_layer_input_gate", [0])[0],
        "attention.head_count_kv": [cache.kv_heads for cache in caches],
        "attention.key_length_swa": caches[0].head_dim,
        "attention.value_length_swa": caches[0].head_dim,
        "attention.shared_kv_layers": sum(op.queries_only for op in stores),
        "rope.dimension_count": caches[-1].head_dim,
        "rope.dimension_count_swa": caches[0].head_dim,
    }
