"""The pre-norm decoder with rotary attention and a SwiGLU MLP that every family is a case of."""

from collections.abc import Callable
from dataclasses import dataclass

from qspec_llm.core.errors import ModelError
from qspec_llm.core.program import (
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
from qspec_llm.models.config import MAX_POSITIONS, Config
from qspec_llm.models.rope import ORIGINAL, rotary

HIDDEN, QKV, ATTENDED, INNER, LOGITS = Buffer
FOREIGN_FIELDS = (
    "attention_multiplier",
    "attn_logit_softcapping",
    "clip_qkv",
    "embedding_multiplier",
    "final_logit_softcapping",
    "logits_scaling",
    "num_experts",
    "num_local_experts",
    "per_layer_config",
    "residual_multiplier",
    "use_bidirectional_attention",
    "use_mrope",
)
"""Derived models that keep their parent's model_type change the arithmetic with these."""


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What sets one family apart from the others."""

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False
    fused: bool = False
    """q, k and v are stored as one matrix, and so are gate and up."""
    partial_rotary: bool = False
    window: Callable[[int], int] = lambda layer: 0
    head_dim: int | None = None
    eps: float = 1e-6
    positions: int = 2048
    """These three stand in for fields that a config leaves out."""


def decoder(config: Config, traits: Traits, max_model_len: int | None) -> Program:
    config.require("hidden_act", "silu", "swish")
    config.require("is_causal", True)
    for name in FOREIGN_FIELDS:
        config.require(name, False, {})
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    layers = config.size("num_hidden_layers", limit=1024)
    heads = config.size("num_attention_heads", limit=1024)
    kv_heads = config.size("num_key_value_heads", heads)
    head_dim = config.size("head_dim", traits.head_dim or hidden // heads, limit=256)
    vocab = config.size("vocab_size")
    if heads % kv_heads or head_dim % 2:
        raise ModelError(f"{heads} heads of size {head_dim} cannot share {kv_heads} KV heads")
    queries, keys = heads * head_dim, kv_heads * head_dim
    qkv, gate_up = {"q": queries, "k": keys, "v": keys}, {"gate": inner, "up": inner}
    if traits.fused:
        qkv, gate_up = {"qkv": queries + 2 * keys}, {"gate_up": 2 * inner}

    ops: list[Op] = [Embed("model.embed_tokens", HIDDEN)]
    for layer in range(layers):
        at = f"model.layers.{layer}."
        attention, mlp = f"{at}self_attn.", f"{at}mlp."
        head_norms = [f"{attention}{name}_norm.weight" for name in "qk" if traits.head_norms]
        norm, mlp_norm = f"{at}input_layernorm.weight", f"{at}post_attention_layernorm.weight"
        ops += [
            _linear(attention, qkv, traits.qkv_bias, HIDDEN, QKV, Epilogue.STORE, norm),
            StoreKV(layer, QKV, *head_norms),
            Attend(layer, QKV, ATTENDED, traits.window(layer)),
            # After the last attention, rows that need no logits have nothing left to give.
            *([PickRows((HIDDEN, ATTENDED))] if layer == layers - 1 else []),
            _linear(attention, {"o": hidden}, traits.output_bias, ATTENDED, HIDDEN, Epilogue.ADD),
            _linear(mlp, gate_up, traits.mlp_bias, HIDDEN, INNER, Epilogue.SWIGLU, mlp_norm),
            _linear(mlp, {"down": hidden}, traits.mlp_bias, INNER, HIDDEN, Epilogue.ADD),
        ]
    head = "model.embed_tokens" if config.flag("tie_word_embeddings") else "lm_head"
    ops.append(Linear((head,), (vocab,), HIDDEN, LOGITS, "model.norm.weight"))
    rope = rotary(config, head_dim, traits.partial_rotary, traits.positions, max_model_len)
    return Program(
        ops=tuple(ops),
        widths=(hidden, queries + 2 * keys, queries, inner, vocab),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        eps=config.number("rms_norm_eps", traits.eps),
        frequencies=tuple(rope.frequencies.tolist()),
        rotary_scale=rope.scale,
        max_positions=min(rope.positions, _plain_positions(config)),
    )


def _plain_positions(config: Config) -> int:
    """Qwen2.5-1M's dual chunk attention is ordinary attention within its first chunk."""
    given = config.fields.get("dual_chunk_attention_config")
    if not given:
        return MAX_POSITIONS
    if not isinstance(given, dict):
        raise ModelError(f"the model's dual_chunk_attention_config of {given!r:.80} is not valid")
    chunks = Config(given)
    size = chunks.size("chunk_size", limit=MAX_POSITIONS)
    first = size - chunks.size("local_size", 0, size - 1, least=0)
    # Beyond the original length it also sharpens attention.
    return min(first, chunks.size(ORIGINAL, first, MAX_POSITIONS))


def _linear(
    prefix: str,
    outputs: dict[str, int],
    bias: bool,
    source: Buffer,
    target: Buffer,
    epilogue: Epilogue,
    norm: str | None = None,
) -> Linear:
    names = tuple(f"{prefix}{name}_proj" for name in outputs)
    biases = tuple(f"{name}.bias" for name in names if bias)
    return Linear(names, tuple(outputs.values()), source, target, norm, epilogue, biases)
