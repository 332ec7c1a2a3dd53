"""What a `qwen4exp` file has beyond a `qwen35moe` one. llama.cpp has no format for dense Qwen4."""

from typing import Any

from qspec_llm.checkpoint.gguf.metadata import Metadata
from qspec_llm.core.assets import GGUF_MATRICES, NGRAM_SEPARATOR
from qspec_llm.core.errors import ModelError
from qspec_llm.core.ngrams import HASHES

CONNECTIONS = {
    "attn_hyper_connection": "hc_attn",
    "mlp_hyper_connection": "hc_ffn",
    "mtp.hyper_connection_mixer": "nextn.hc_head",
}
CONNECTION_PARTS = {
    "hc_norm": "norm",
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
}
OUTER = {f"model.hyper_connection_mixer.{a}": f"output_hc_{b}" for a, b in CONNECTION_PARTS.items()}
IN_BLOCK = {
    **{f"{a}.{c}": f"{b}_{d}" for a, b in CONNECTIONS.items() for c, d in CONNECTION_PARTS.items()},
    "self_attn.indexer.q_proj": "indexer.q_proj",
    "self_attn.indexer.k_proj": "indexer.k_proj",
    "self_attn.indexer.q_layernorm": "indexer.q_norm",
    "self_attn.indexer.k_layernorm": "indexer.k_norm",
    "ple.key_proj": "ple_key",
    "ple.value_proj": "ple_value",
    "ple.norm_key": "ple_norm_key",
    "ple.norm_query": "ple_norm_query",
    "ple.norm_conv": "ple_norm_conv",
    "ple.conv1d": "ple_conv1d",
}
HASH_FIELDS = {
    "multipliers": "ple.layer_multipliers",
    "sizes": "ple.head_vocab_sizes",
    "offsets": "ple.head_offsets",
}


def own_fields(data: Metadata) -> dict[str, Any]:
    """Its files always gate a delta net by a sigmoid."""
    ratios = data.by_layer("attention.compress_ratios") or [data.get("attention.compress_ratios")]
    # Under some versions of transformers, the converter writes 0 for layers that have an indexer.
    if len(used := set(ratios) - {0, None}) != 1:
        raise ModelError(
            f"in {data.file.path}, attention.compress_ratios of {ratios!r:.80} does not give one "
            "size for the indexer's blocks; use another GGUF file, or the original model"
        )
    return _ngram_fields(data) | {
        "model_type": "qwen4_exp",
        GGUF_MATRICES: True,
        "output_gate_type": "sigmoid",
        "hc_count": data.typed("hyper_connection.count", int),
        "hc_lowrank": data.typed("hyper_connection.low_rank", int),
        "indexer_n_heads": data.typed("attention.indexer.head_count", int),
        "indexer_head_dim": data.typed("attention.indexer.key_length", int),
        "indexer_budget": data.typed("attention.indexer.top_k", int),
        "indexer_compress_ratio": used.pop(),
    }


def _ngram_fields(data: Metadata) -> dict[str, Any]:
    if not (layers := data.typed("ple.layers", list, [])):
        return {}
    if len(layers) > 1 or type(layers[0]) is not int:  # The file has room for only one table.
        data.refuse(f"a ple.layers of {layers!r:.80}")
    data.get("ple.image_token_id")
    longest, heads = data.typed("ple.ngram_size", int), data.typed("ple.heads_per_ngram", int)
    width = data.typed("embedding_length_per_layer_input", int)
    return {
        "ple_layer_ids": [layers[0] + 1],
        "ngram_size": longest,
        "heads_per_ngram": heads,
        "ple_embed_dim": (longest - 1) * heads * width,
        "ple_conv_kernel_size": data.typed("ple.conv_kernel", int),
        NGRAM_SEPARATOR: data.typed("ple.eos_token_id", int),
        HASHES: {str(layers[0]): {n: data.typed(key, list) for n, key in HASH_FIELDS.items()}},
    }
