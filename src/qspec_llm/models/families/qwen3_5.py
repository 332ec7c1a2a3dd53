"""Qwen3.5, dense or with experts. Three layers in four are recurrent, and it has an MTP head."""

from qspec_llm.core.errors import ModelError
from qspec_llm.core.ops import (
    Activation,
    DeltaNet,
    Embed,
    Gate,
    Gather,
    HiddenStatesIn,
    Indexer,
    Norm,
    Rope,
    Span,
)
from qspec_llm.core.program import Program, State
from qspec_llm.models.builder import (
    EMBEDDING,
    HIDDEN,
    MAX_HEAD_DIM,
    MAX_HEADS,
    Builder,
    Heads,
    activation_of,
)
from qspec_llm.models.config import Config
from qspec_llm.models.decoder import FULL, refuse_foreign_fields
from qspec_llm.models.families.qwen3 import add_experts
from qspec_llm.models.rope import rotary

RECURRENT = "linear_attention"
MAX_TAPS = 16
DEFAULTS = {
    "max_position_embeddings": 32768,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}


def dense(config: Config, max_model_len: int | None) -> Program:
    refuse_foreign_fields(config)
    return _program(config.with_defaults(**DEFAULTS), max_model_len)


def with_experts(config: Config, max_model_len: int | None) -> Program:
    refuse_foreign_fields(config, "num_experts")
    config.require("mlp_only_layers", [])
    config.require("norm_topk_prob", True)
    config = config.with_defaults(
        **DEFAULTS,
        num_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
        norm_topk_prob=True,
    )
    return _program(config, max_model_len)


def _program(config: Config, max_model_len: int | None) -> Program:
    config.require("attn_output_gate", True)
    config.require("output_gate_type", "swish", "silu")
    model = Builder(config, activation_of(config, "hidden_act", "silu", "swish"))
    # Text has one position for all three sections of a multimodal rotation, so that is plain.
    rope, positions = rotary(config, Heads.of(config).dim, True, max_model_len, sections=True)
    interval = config.size("full_attention_interval", 4)
    kinds = config.layer_types(
        (FULL, RECURRENT), lambda i: RECURRENT if (i + 1) % interval else FULL
    )

    model.embed()
    for layer, kind in enumerate(kinds):
        at = f"model.layers.{layer}."
        if kind == RECURRENT:
            add_delta_net(model, at, f"{at}input_layernorm.weight")
        else:
            add_attention(model, at, f"{at}input_layernorm.weight", rope)
        _add_mlp(model, at)
    # A head with a table of its own is left out, which changes no output.
    has_head = config.size("mtp_num_hidden_layers", 0, least=0) > 0
    has_head = has_head and not config.flag("mtp_use_dedicated_embeddings")
    head = _mtp_head(config, rope, positions) if has_head else None
    return model.finish(positions, norm_offset=1.0, head=head)


def _mtp_head(config: Config, rope: Rope, positions: int) -> Program:
    """Its row at a position has that token, and the model's hidden state from the one before."""
    model = Builder(config)
    width = model.hidden
    token, before = model.buffer("token", width), model.buffer("before", width)
    joined = model.buffer("joined", 2 * width)
    model.add(
        Embed(EMBEDDING, HIDDEN),
        Norm(HIDDEN, token, "mtp.pre_fc_norm_embedding.weight"),
        HiddenStatesIn(HIDDEN),
        Norm(HIDDEN, before, "mtp.pre_fc_norm_hidden.weight"),
        Gather((Span(token, 0, width), Span(before, 0, width)), joined),
    )
    model.linear("mtp.", {"fc": width}, joined, "hidden")
    at = "mtp.layers.0."
    # Nothing comes before position 0.
    add_attention(model, at, f"{at}input_layernorm.weight", rope, first=1)
    _add_mlp(model, at)
    return model.finish(positions, "mtp.norm.weight", norm_offset=1.0)


def add_attention(
    model: Builder,
    at: str,
    norm: str | None,
    rope: Rope,
    first: int = 0,
    indexer: Indexer | None = None,
) -> None:
    heads, bias = Heads.of(model.config), model.config.flag("attention_bias")
    at, dim = f"{at}self_attn.", heads.dim
    outputs = {"q_proj": 2 * heads.queries, "k_proj": heads.keys, "v_proj": heads.keys}
    mixed = model.linear(at, outputs, model.source, "mixed", norm=norm, bias=bias)
    # Each head's query is followed by the gate of its output.
    starts = range(0, 2 * heads.queries, 2 * dim)
    queries = [Span(mixed, start, dim) for start in starts]
    qkv = model.buffer("qkv", heads.queries + 2 * heads.keys)
    gates = model.buffer("gates", heads.queries)
    model.add(
        Gather((*queries, Span(mixed, 2 * heads.queries, 2 * heads.keys)), qkv),
        Gather(tuple(Span(mixed, start + dim, dim) for start in starts), gates),
    )
    norms = {"query_norm": f"{at}q_norm.weight", "key_norm": f"{at}k_norm.weight"}
    attended = model.attend(
        qkv, heads, model.cache(heads), rope, None, first, indexer=indexer, **norms
    )
    model.add(Gate(gates, attended, Activation.SIGMOID))
    model.add_to_hidden(f"{at}o_proj", attended, bias=bias)


def add_delta_net(
    model: Builder, at: str, norm: str | None, gate: Activation = Activation.SILU
) -> None:
    config, at = model.config, f"{at}linear_attn."
    shape = State(
        config.size("linear_num_key_heads", limit=MAX_HEADS),
        config.size("linear_num_value_heads", limit=MAX_HEADS),
        config.size("linear_key_head_dim", limit=MAX_HEAD_DIM),
        config.size("linear_value_head_dim", limit=MAX_HEAD_DIM),
        config.size("linear_conv_kernel_dim", limit=MAX_TAPS),
    )
    if shape.value_heads % shape.key_heads:
        raise ModelError("the model's linear_num_key_heads must divide its linear_num_value_heads")
    values = shape.value_heads * shape.value_dim
    inputs = {"in_proj_qkv": shape.channels, "in_proj_z": values}
    rates = {"in_proj_b": shape.value_heads, "in_proj_a": shape.value_heads}
    target = model.buffer("attended", values)
    model.add(
        DeltaNet(
            model.state(shape),
            model.linear(at, inputs, model.source, "mixed", norm=norm),
            model.linear(at, rates, model.source, "rates", norm=norm, delicate=True),
            target,
            taps=f"{at}conv1d.weight",
            log_decay=f"{at}A_log",
            decay_bias=f"{at}dt_bias",
            norm=f"{at}norm.weight",
            gate=gate,
        )
    )
    model.add_to_hidden(f"{at}out_proj", target)


def _add_mlp(model: Builder, at: str) -> None:
    config, norm = model.config, f"{at}post_attention_layernorm.weight"
    if not config.fields.get("num_experts"):
        inner = model.gate_and_up(f"{at}mlp.", config.size("intermediate_size"), norm)
        model.add_to_hidden(f"{at}mlp.down_proj", inner)
        return
    # The shared expert reads the residual stream before the others add to it.
    inner = start_shared_expert(model, at, norm)
    add_experts(model, at, norm)
    model.add_to_hidden(f"{at}mlp.shared_expert.down_proj", inner)


def start_shared_expert(model: Builder, at: str, norm: str | None) -> int:
    """Returns the buffer that its down projection reads."""
    shared, size = f"{at}mlp.shared_expert", model.config.size("shared_expert_intermediate_size")
    inner = model.gate_and_up(f"{shared}.", size, norm)
    gate = model.linear(shared, {"_gate": 1}, model.source, "share", norm=norm, delicate=True)
    model.add(Gate(gate, inner, Activation.SIGMOID))
    return inner


TYPES = {
    "qwen3_5": dense,
    "qwen3_5_text": dense,
    "qwen3_5_moe": with_experts,
    "qwen3_5_moe_text": with_experts,
}
