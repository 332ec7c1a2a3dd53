"""The pre-norm decoder with rotary attention and a SwiGLU MLP that many families are a case of."""

from collections.abc import Callable
from dataclasses import dataclass

from qspec_llm.core.errors import ModelError
from qspec_llm.core.ops import ScaleByPosition
from qspec_llm.core.program import Program
from qspec_llm.models.builder import HIDDEN, Builder, Heads, activation_of
from qspec_llm.models.config import MAX_POSITIONS, Config
from qspec_llm.models.rope import ORIGINAL, rotary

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
FULL, SLIDING = "full_attention", "sliding_attention"

Windows = Callable[[int], int]
"""Gives each layer's window, or 0 for none."""


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What sets one such family apart from the others."""

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False
    fused: bool = False
    """q, k and v are stored as one matrix, and so are gate and up."""
    partial_rotary: bool = False
    rope_sections: bool = False
    """The rotation is split into sections for images, which for text is a plain one."""
    rotates: Callable[[int], bool] = lambda layer: True
    window: Windows = lambda layer: 0
    embedding_scale: float = 1.0
    attention_divisor: float | None = None
    query_scaling: tuple[float, int] | None = None
    """The gain and the step by which queries grow with their position."""
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    sparse: Callable[[int], bool] = lambda layer: True
    add_experts: Callable[[Builder, str, str], None] | None = None
    """Takes the place of the MLP in a sparse layer, given the layer's prefix and its norm."""
    reads: tuple[str, ...] = ()
    """Those of `FOREIGN_FIELDS` that are the family's own."""


def decoder(config: Config, traits: Traits, max_model_len: int | None) -> Program:
    refuse_foreign_fields(config, *traits.reads)
    model = Builder(config, activation_of(config, "hidden_act", "silu", "swish"))
    heads = Heads.of(config)
    rope, positions = rotary(
        config, heads.dim, traits.partial_rotary, max_model_len, traits.rope_sections
    )
    qkv = {"q_proj": heads.queries, "k_proj": heads.keys, "v_proj": heads.keys}
    if traits.fused:
        qkv = {"qkv_proj": sum(qkv.values())}

    model.embed(traits.embedding_scale)
    for layer in range(model.layers):
        at = f"model.layers.{layer}."
        attention, norm = f"{at}self_attn.", f"{at}input_layernorm.weight"
        source = model.linear(attention, qkv, HIDDEN, "qkv", norm=norm, bias=traits.qkv_bias)
        if traits.query_scaling:
            model.add(ScaleByPosition(source, heads.queries, *traits.query_scaling))
        attended = model.attend(
            source,
            heads,
            model.cache(heads, traits.window(layer)),
            rope if traits.rotates(layer) else None,
            traits.attention_divisor,
            query_norm=f"{attention}q_norm.weight" if traits.head_norms else None,
            key_norm=f"{attention}k_norm.weight" if traits.head_norms else None,
        )
        scale, norm = traits.residual_scale, f"{at}post_attention_layernorm.weight"
        model.add_to_hidden(f"{attention}o_proj", attended, bias=traits.output_bias, scale=scale)
        if traits.add_experts and traits.sparse(layer):
            traits.add_experts(model, at, norm)
            continue
        size, bias = config.size("intermediate_size"), traits.mlp_bias
        inner = model.gate_and_up(f"{at}mlp.", size, norm, fused=traits.fused, bias=bias)
        model.add_to_hidden(f"{at}mlp.down_proj", inner, bias=bias, scale=scale)
    return model.finish(min(positions, _plain_positions(config)), scale=traits.logit_scale)


def refuse_foreign_fields(config: Config, *own: str) -> None:
    for name in FOREIGN_FIELDS:
        if name not in own:
            config.require(name, False, {})


def windows(config: Config, default: int, sliding: Callable[[int], bool]) -> Windows:
    """`sliding` says which layers have the window where the config has no layer_types."""
    # Here null means no window, which is not the same as leaving the field out.
    if "sliding_window" in config.nulls:
        return lambda layer: 0
    size = config.size("sliding_window", default, MAX_POSITIONS, least=0)
    kinds = config.layer_types((FULL, SLIDING), lambda layer: SLIDING if sliding(layer) else FULL)
    return lambda layer: size if kinds[layer] == SLIDING else 0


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
