"""The Llama architecture."""

from qspec_llm.errors import ModelError
from qspec_llm.models.config import Config
from qspec_llm.models.rope import rotary_frequencies
from qspec_llm.program import (
    Attend,
    Buffer,
    Embed,
    Epilogue,
    Linear,
    Op,
    PickRows,
    Program,
    StoreKV,
)

HIDDEN, QKV, ATTENDED, INNER, LOGITS = Buffer


def llama(config: Config) -> Program:
    config.require("hidden_act", "silu", "swish")
    config.require("attention_bias", False)
    config.require("mlp_bias", False)
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    layers = config.size("num_hidden_layers", limit=1024)
    heads = config.size("num_attention_heads", limit=1024)
    kv_heads = config.size("num_key_value_heads", heads)
    head_dim = config.size("head_dim", hidden // heads, limit=1024)
    vocab = config.size("vocab_size")
    if heads % kv_heads or head_dim % 2:
        raise ModelError(f"{heads} heads of size {head_dim} cannot share {kv_heads} KV heads")
    queries, keys = heads * head_dim, kv_heads * head_dim

    ops: list[Op] = [Embed("model.embed_tokens", HIDDEN)]
    for layer in range(layers):
        at = f"model.layers.{layer}."
        qkv = tuple(f"{at}self_attn.{name}_proj" for name in "qkv")
        gate_up = (f"{at}mlp.gate_proj", f"{at}mlp.up_proj")
        mlp_norm = f"{at}post_attention_layernorm.weight"
        ops += [
            Linear(qkv, (queries, keys, keys), HIDDEN, QKV, f"{at}input_layernorm.weight"),
            StoreKV(layer, QKV),
            Attend(layer, QKV, ATTENDED),
            # After the last attention, rows that need no logits have nothing left to give.
            *([PickRows((HIDDEN, ATTENDED))] if layer == layers - 1 else []),
            Linear((f"{at}self_attn.o_proj",), (hidden,), ATTENDED, HIDDEN, None, Epilogue.ADD),
            Linear(gate_up, (inner, inner), HIDDEN, INNER, mlp_norm, Epilogue.SWIGLU),
            Linear((f"{at}mlp.down_proj",), (hidden,), INNER, HIDDEN, None, Epilogue.ADD),
        ]
    head = "model.embed_tokens" if config.fields.get("tie_word_embeddings") else "lm_head"
    ops.append(Linear((head,), (vocab,), HIDDEN, LOGITS, "model.norm.weight"))
    return Program(
        ops=tuple(ops),
        widths=(hidden, queries + 2 * keys, queries, inner, vocab),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        eps=config.number("rms_norm_eps", 1e-6),
        frequencies=rotary_frequencies(config, head_dim),
        rotary_scale=1.0,
        max_positions=config.size("max_position_embeddings", 2048, limit=2**24),
    )
