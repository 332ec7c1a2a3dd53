"""Qwen4, dense or with experts: Qwen3.5's layers on several residual streams.

An indexer chooses the tokens that attention reads. With experts, it has n-gram embeddings too.
"""

from qspec_llm.core import ops
from qspec_llm.core.assets import GGUF_MATRICES, MLX_STREAMS
from qspec_llm.core.errors import ModelError
from qspec_llm.core.ops import Activation, Epilogue, Rope, Span
from qspec_llm.core.program import Program
from qspec_llm.core.rows import PAGE_TOKENS
from qspec_llm.models.builder import EMBEDDING, HIDDEN, MAX_HEAD_DIM, MAX_HEADS, Heads
from qspec_llm.models.config import MAX_POSITIONS, Config
from qspec_llm.models.decoder import FULL, refuse_foreign_fields
from qspec_llm.models.families import qwen3_5
from qspec_llm.models.families.qwen3 import add_experts
from qspec_llm.models.families.qwen3_5 import RECURRENT
from qspec_llm.models.ngrams import add_ngrams, embed_ngrams
from qspec_llm.models.rope import rotary
from qspec_llm.models.streams import StreamsBuilder

INDEXED = ("indexed_attention", "qwen_sparse_attention", FULL)
"""All three names mean attention with an indexer."""
GATES = {"silu": Activation.SILU, "swish": Activation.SILU, "sigmoid": Activation.SIGMOID}
DEFAULTS = qwen3_5.DEFAULTS | {
    "partial_rotary_factor": 1,
    "hc_count": 4,
    "hc_lowrank": 320,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
EXPERT_DEFAULTS = {
    "indexer_n_heads": 4,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "norm_topk_prob": True,
}


def dense(config: Config, max_model_len: int | None) -> Program:
    refuse_foreign_fields(config)
    config.require("ple_layer_ids", [])
    return _program(config.with_defaults(**DEFAULTS, indexer_n_heads=16), max_model_len)


def with_experts(config: Config, max_model_len: int | None) -> Program:
    refuse_foreign_fields(config, "num_experts")
    config.require("mlp_only_layers", [])
    return _program(config.with_defaults(**DEFAULTS, **EXPERT_DEFAULTS), max_model_len)


def _program(config: Config, max_model_len: int | None) -> Program:
    if config.fields.get("quantization"):
        raise ModelError(f"this Qwen4 model was quantized for MLX, {MLX_STREAMS}")
    config.require("hidden_act", "silu", "swish")
    config.require("attn_output_gate", True)
    config.require("output_gate_type", *GATES)
    model, gate = StreamsBuilder(config), GATES[config.fields.get("output_gate_type", "silu")]
    rope, positions = rotary(config, Heads.of(config).dim, True, max_model_len, sections=True)
    interval = config.size("full_attention_interval", 4)
    kinds = config.layer_types(
        (*INDEXED, RECURRENT), lambda i: RECURRENT if (i + 1) % interval else FULL
    )

    model.embed()
    ngrams = embed_ngrams(model)
    for layer, kind in enumerate(kinds):
        at = f"model.layers.{layer}."
        if layer in ngrams:
            add_ngrams(model, f"{at}ple.", ngrams[layer])
        model.read_streams(f"{at}attn_hyper_connection.")
        if kind == RECURRENT:
            qwen3_5.add_delta_net(model, at, None, gate)
        else:
            _add_attention(model, at, rope)
        _add_mlp(model, at)
    model.read_streams("model.hyper_connection_mixer.", writes=False)
    head = _mtp_head(config, rope, positions) if _has_usual_head(config) else None
    return model.finish(positions, None, norm_offset=1.0, head=head)


def _has_usual_head(config: Config) -> bool:
    """A head of another kind is left out, which changes no output."""
    own = config.fields.get("mtp")
    fields = (own if isinstance(own, dict) else {}) | config.fields
    kinds = fields.get("mtp_layer_types", own.get("layer_types") if isinstance(own, dict) else None)
    return (
        config.size("mtp_num_hidden_layers", config.size("num_mtp_layers", 0, least=0), least=0) > 0
        and not config.flag("mtp_use_dedicated_embeddings")
        and fields.get("mtp_use_hidden_state_from_layer") is None
        and not (isinstance(kinds, list) and RECURRENT in kinds)
    )


def _mtp_head(config: Config, rope: Rope, positions: int) -> Program:
    """Its row at a position has that token, and the model's streams from the one before."""
    model = StreamsBuilder(config)
    width, token = model.hidden, model.buffer("token", model.hidden)
    model.add(
        ops.Embed(EMBEDDING, model.source),
        ops.Norm(model.source, token, "mtp.pre_fc_norm_embedding.weight"),
        ops.HiddenStatesIn(HIDDEN),
    )
    before, streams = model.normed(HIDDEN, "mtp.pre_fc_norm_hidden.weight"), []
    is_joined = config.flag(GGUF_MATRICES)  # There one matrix has both fc_embedding and fc_hidden.
    for first in range(0, model.wide, width):
        spans = (*[Span(token, 0, width)] * is_joined, Span(before, first, width))
        model.add(ops.Gather(spans, inputs := model.buffer("inputs", len(spans) * width)))
        matrix = {"fc" if is_joined else "fc_hidden": width}
        streams.append(Span(model.linear("mtp.", matrix, inputs, f"stream at {first}"), 0, width))
    model.add(ops.Gather(tuple(streams), HIDDEN))
    if not is_joined:
        embedded = model.linear("mtp.", {"fc_embedding": width}, token, "block's output")
        model.add(ops.SpreadOverStreams(embedded, HIDDEN, None))
    model.read_streams("mtp.layers.0.attn_hyper_connection.")
    _add_attention(model, "mtp.layers.0.", rope, first=1)  # Nothing comes before position 0.
    _add_mlp(model, "mtp.layers.0.")
    model.read_streams("mtp.hyper_connection_mixer.", writes=False)
    return model.finish(positions, None, outputs=(HIDDEN,), norm_offset=1.0)


def _add_attention(model: StreamsBuilder, at: str, rope: Rope, first: int = 0) -> None:
    config, own = model.config, f"{at}self_attn.indexer."
    config.require("indexer_kv_heads", 1)
    dim = config.size("indexer_head_dim", limit=MAX_HEAD_DIM, least=2 * len(rope.frequencies))
    heads = Heads(config.size("indexer_n_heads", limit=MAX_HEADS), 1, dim)
    block = config.size("indexer_compress_ratio")
    budget = config.size("indexer_budget", limit=MAX_POSITIONS)
    if PAGE_TOKENS % block or budget % block:
        raise ModelError(
            f"the model's indexer_compress_ratio of {block} must divide both its indexer_budget "
            f"and the {PAGE_TOKENS} tokens of a page"
        )
    outputs = {"index_qk_proj": heads.queries + dim}
    if config.flag(GGUF_MATRICES):
        outputs = {"q_proj": heads.queries, "k_proj": dim}
    indexer = ops.Indexer(
        model.cache(heads),
        model.linear(own, outputs, model.source, "index"),
        heads.count,
        rope,
        query_norm=f"{own}q_layernorm.weight",
        key_norm=f"{own}k_layernorm.weight",
        block=block,
        budget=budget,
    )
    qwen3_5.add_attention(model, at, None, rope, first, indexer)


def _add_mlp(model: StreamsBuilder, at: str) -> None:
    model.read_streams(f"{at}mlp_hyper_connection.")
    if not model.config.fields.get("num_experts"):
        inner = model.gate_and_up(f"{at}mlp.", model.config.size("intermediate_size"), None)
        model.add_to_hidden(f"{at}mlp.down_proj", inner)
        return
    inner = qwen3_5.start_shared_expert(model, at, None)
    add_experts(model, at, None, target=model.output, epilogue=Epilogue.STORE)
    model.add_to_hidden(f"{at}mlp.shared_expert.down_proj", inner, epilogue=Epilogue.ADD)


TYPES = {
    "qwen4": dense,
    "qwen4_text": dense,
    **dict.fromkeys(("qwen4_moe", "qwen4_moe_text", "qwen4_exp", "qwen4_exp_text"), with_experts),
}
