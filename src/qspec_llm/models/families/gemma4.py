"""Gemma 4: two head shapes, and by size shared caches, embeddings for each layer, or experts."""

import math

from qspec_llm.core.errors import ModelError
from qspec_llm.core.matrix import table_parts
from qspec_llm.core.ops import Embed, Epilogue, Gate, Gather, Norm, Scale, Span
from qspec_llm.core.program import Program
from qspec_llm.models.builder import HIDDEN, MAX_EXPERTS, Builder, Heads
from qspec_llm.models.config import MAX_POSITIONS, Config
from qspec_llm.models.decoder import FULL, SLIDING, refuse_foreign_fields
from qspec_llm.models.families import gemma3
from qspec_llm.models.rope import rotary

DEFAULTS = gemma3.DEFAULTS | {"vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512}
ROPES = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
SLIDING_PATTERN = 6
HEAD_FIELDS = {"head_dim", "num_key_value_heads"}
"""All that per_layer_config may change."""


def gemma4(config: Config, max_model_len: int | None) -> Program:
    config = config.with_defaults(
        **DEFAULTS, hidden_size_per_layer_input=256, rope_parameters=ROPES
    )
    own = ("final_logit_softcapping", "num_experts", "per_layer_config")
    refuse_foreign_fields(config, *own, "use_bidirectional_attention")
    config.require("use_bidirectional_attention", "vision", False)  # Text stays causal.
    model = gemma3.start(config)
    kinds = config.layer_types(
        (FULL, SLIDING), lambda layer: SLIDING if (layer + 1) % SLIDING_PATTERN else FULL
    )
    kinds[-1] = FULL  # As transformers has it.
    first_shared = model.layers - config.size("num_kv_shared_layers", 0, least=0)
    if set(kinds[: max(first_shared, 0)]) != set(kinds):
        raise ModelError("the model's num_kv_shared_layers leaves a layer with no cache to read")
    width = config.size("hidden_size_per_layer_input", least=0)
    inputs = _add_layer_inputs(model, width) if width else None

    caches: dict[str, tuple[int, Heads]] = {}
    for layer, kind in enumerate(kinds):
        at, shares = f"model.layers.{layer}.", layer >= first_shared
        heads = _heads(config, layer, kind)
        if not shares:
            caches[kind] = model.cache(heads, gemma3.window_of(config, kind)), heads
        if heads != caches[kind][1]:
            raise ModelError("the model's per_layer_config differs between layers of one cache")
        _add_attention(model, at, kind, *caches[kind], shares, max_model_len)
        doubled = shares and config.flag("use_double_wide_mlp")
        output = gemma3.mlp(model, at, config.size("intermediate_size") * (2 if doubled else 1))
        if config.flag("enable_moe_block"):
            output = _with_experts(model, at, output)
        gemma3.add_normed(model, output, f"{at}post_feedforward_layernorm")
        if inputs is not None:
            _add_layer_input(model, at, Span(inputs, layer * width, width))
        model.add(Scale(HIDDEN, f"{at}layer_scalar"))
    positions = config.size("max_position_embeddings", limit=MAX_POSITIONS)
    return model.finish(positions, cap=gemma3.logit_cap(config))


def unified(config: Config, max_model_len: int | None) -> Program:
    config.require("hidden_size_per_layer_input", 0)
    config.require("enable_moe_block", False)
    config = config.with_defaults(
        hidden_size_per_layer_input=0, sliding_window=1024, max_position_embeddings=262144
    )
    return gemma4(config, max_model_len)


def _heads(config: Config, layer: int, kind: str) -> Heads:
    """transformers now saves as per_layer_config what the published files call global."""
    if (listed := config.fields.get("per_layer_config")) is not None:
        known = isinstance(listed, dict) and all(
            str(key).isdecimal() and isinstance(fields, dict) and fields.keys() <= HEAD_FIELDS
            for key, fields in listed.items()
        )
        if not known:
            raise ModelError(f"the model's per_layer_config of {listed!r:.80} is not supported")
        by_layer = {str(key).lstrip("0") or "0": fields for key, fields in listed.items()}
        return Heads.of(config.changed(**by_layer.get(str(layer), {})))
    if kind == FULL:
        config = config.changed(head_dim=config.size("global_head_dim", 512))
        if config.flag("attention_k_eq_v") and "num_global_key_value_heads" in config.fields:
            config = config.changed(num_key_value_heads=config.size("num_global_key_value_heads"))
    return Heads.of(config)


def _add_attention(
    model: Builder,
    at: str,
    kind: str,
    cache: int,
    heads: Heads,
    shares: bool,
    max_model_len: int | None,
) -> None:
    config, attention = model.config, f"{at}self_attn."
    keys_as_values = kind == FULL and config.flag("attention_k_eq_v")
    outputs = {"q_proj": heads.queries}
    if not shares:
        outputs["k_proj"] = heads.keys
    if not shares and not keys_as_values:
        outputs["v_proj"] = heads.keys
    norm, bias = f"{at}input_layernorm.weight", config.flag("attention_bias")
    qkv = model.linear(attention, outputs, HIDDEN, "qkv", norm=norm, bias=bias)
    if not shares and keys_as_values:
        spans = Span(qkv, 0, heads.queries + heads.keys), Span(qkv, heads.queries, heads.keys)
        qkv = model.buffer("qkv", heads.queries + 2 * heads.keys)
        model.add(Gather(spans, qkv))
    rope_config = config.changed(rope_parameters=gemma3.rope_fields(config, kind))
    attended = model.attend(
        qkv,
        heads,
        cache,
        rotary(rope_config, heads.dim, False, max_model_len).rope,
        divisor=1.0,
        query_norm=f"{attention}q_norm.weight",
        key_norm=None if shares else f"{attention}k_norm.weight",
        value_norm=not shares,
        queries_only=shares,
    )
    output = model.linear(attention, {"o_proj": model.hidden}, attended, "block", bias=bias)
    gemma3.add_normed(model, output, f"{at}post_attention_layernorm")


def _with_experts(model: Builder, at: str, dense: int) -> int:
    """The experts run beside the MLP, and each of the two has a norm of its own."""
    config, both = model.config, model.buffer("both", model.hidden)
    model.add(Norm(dense, both, f"{at}post_feedforward_layernorm_1.weight"))
    router = {"proj": config.size("num_experts", limit=MAX_EXPERTS)}
    options = {"norm": f"{at}router.scale", "scale": 1 / math.sqrt(model.hidden), "delicate": True}
    model.experts(
        f"{at}experts.",
        model.linear(f"{at}router.", router, HIDDEN, "scores", **options),
        config.size("top_k_experts"),
        config.size("moe_intermediate_size"),
        f"{at}pre_feedforward_layernorm_2.weight",
        dense,
        scales=f"{at}router.per_expert_scale",
        epilogue=Epilogue.STORE,
    )
    gemma3.add_normed(model, dense, f"{at}post_feedforward_layernorm_2", both)
    return both


def _add_layer_inputs(model: Builder, width: int) -> int:
    """What each layer is told about the token: a row of a table, and a view of its embedding."""
    if model.config.size("vocab_size_per_layer_input", 262144) != model.vocab:
        raise ModelError("the model's vocab_size_per_layer_input differs from its vocab_size")
    total = model.layers * width
    inputs = model.buffer("layer inputs", total)
    for name, tokens in table_parts("model.embed_tokens_per_layer", (model.vocab, total)).items():
        model.add(Embed(name, inputs, tokens))
    model.add(Scale(inputs, math.sqrt(width)))
    projection = {"per_layer_model_projection": total}
    viewed = model.linear("model.", projection, HIDDEN, "views", scale=1 / math.sqrt(model.hidden))
    model.add(
        Norm(viewed, inputs, "model.per_layer_projection_norm.weight", Epilogue.ADD, width),
        Scale(inputs, math.sqrt(0.5)),
    )
    return inputs


def _add_layer_input(model: Builder, at: str, span: Span) -> None:
    gate = model.linear(at, {"per_layer_input_gate": span.columns}, HIDDEN, "gates")
    own = model.buffer("layer input", span.columns)
    model.add(Gather((span,), own), Gate(gate, own, model.activation))
    output = model.linear(at, {"per_layer_projection": model.hidden}, own, "block")
    gemma3.add_normed(model, output, f"{at}post_per_layer_input_norm")


TYPES = {
    "gemma4": gemma4,
    "gemma4_text": gemma4,
    "gemma4_unified": unified,
    "gemma4_unified_text": unified,
}
