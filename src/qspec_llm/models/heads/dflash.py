"""DFlash, which drafts a block of tokens in one pass, and DSpark, which is built on it.

The model's hidden states become the keys and values of every layer. The block is the last known
token and then mask tokens, whose rows all see one another. DSpark adds a low-rank correction of
each draft's logits by the token before it, and a head that predicts the chance of acceptance.

In a sliding layer, each row's window ends at that row, as in the `dflash` package. `speculators`
trains with one window for the whole block, which reaches back a few more positions.
"""

from dataclasses import replace

from qspec_llm.core import ops
from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.options import MAX_SPEC_TOKENS
from qspec_llm.core.program import Program
from qspec_llm.core.published_head import BlockHead
from qspec_llm.models.builder import HIDDEN
from qspec_llm.models.heads import published
from qspec_llm.models.heads.published import DecoderLayers, Settings, Target, columns, joined

MAX_BLOCK = 8 * MAX_SPEC_TOKENS


def load(drafter: ModelAssets, model: ModelAssets, program: Program) -> BlockHead:
    settings, (target, weights) = (
        Settings.of(drafter.config),
        published.fit(drafter, model, program),
    )
    config, dspark = settings.config, _is_dspark(settings)
    return BlockHead(
        "dspark" if dspark else "dflash",
        *programs(settings, target),
        weights,
        hidden_layers(settings, target),
        block_size=config.size("block_size", 8 if settings.speculators else 16, MAX_BLOCK, least=2),
        mask_token=config.size("mask_token_id", limit=program.vocab - 1, least=0),
        first_row=0 if config.flag("sample_from_anchor", dspark) else 1,
    )


def hidden_layers(settings: Settings, target: Target) -> tuple[int, ...]:
    listed = settings.layer_ids("aux_hidden_state_layer_ids", 0)
    if listed := listed or settings.layer_ids("target_layer_ids", 1):
        return listed
    # The authors' default spreads one for each of the drafter's layers over the model.
    count, last = settings.config.size("num_hidden_layers"), target.layers - 3
    if count == 1:
        return (target.layers // 2 + 1,)
    return tuple(round(1 + index * (last - 1) / (count - 1)) + 1 for index in range(count))


def programs(settings: Settings, target: Target) -> tuple[Program, Program, Program]:
    settings.config.require("projector_type", "dspark")
    return _backbone(settings, target), _output(settings, target), _step(settings, target)


def _is_dspark(settings: Settings) -> bool:
    names = (published.SPECULATORS_TYPE, "projector_type", "architectures")
    return any("dspark" in str(settings.config.fields.get(name)).lower() for name in names)


def _backbone(settings: Settings, target: Target) -> Program:
    config, model = settings.config, settings.builder()
    layers = DecoderLayers(model, head_norms=True)
    states = model.buffer(
        "inputs", len(hidden_layers(settings, target)) * settings.model_hidden_size
    )
    model.add(ops.HiddenStatesIn(states))
    context = model.linear("fc", {"": model.hidden}, states, "context")
    outputs = dict.fromkeys(("k_proj", "v_proj"), layers.heads.keys)
    for layer, cache in enumerate(layers.caches):
        at, norm = f"layers.{layer}.self_attn.", "hidden_norm.weight"
        both = model.linear(at, outputs, context, "keys and values", norm=norm, bias=layers.bias)
        model.add(ops.StoreKV(cache, both, 0, layers.rope, **layers.head_norms(layer)))
    model.add(ops.Embed(target.embedding, HIDDEN))
    on_all_rows = len(model.ops)

    if (scale := config.factor("input_embedding_scale", 1)) != 1:
        model.add(ops.Scale(HIDDEN, scale))
    for layer, sliding in enumerate(layers.sliding):
        causal = sliding and not config.flag("sliding_window_non_causal")
        layers.add(
            layer, causal=causal if settings.speculators else config.flag("is_causal", causal)
        )
    model.add(ops.HiddenStatesOut(HIDDEN, "norm.weight"))
    return _picked_after(model.program(target.max_positions), on_all_rows)


def _picked_after(program: Program, count: int) -> Program:
    """Drops all rows but a block's after `count` ops, though later ops write the caches too."""
    listed = [op for op in program.ops if not isinstance(op, ops.PickRows)]
    live = frozenset[int]()
    for op in reversed(listed[count:]):
        live = ops.live_before(op, live)
    pick = ops.PickRows(tuple(sorted(live)))
    return replace(program, ops=(*listed[:count], pick, *listed[count:]))


def _output(settings: Settings, target: Target) -> Program:
    config, model = settings.config, settings.builder(settings.draft_vocab)
    model.add(ops.HiddenStatesIn(HIDDEN))
    scale = config.factor("output_multiplier", 1)
    logits = model.linear(target.output, {"": model.vocab}, HIDDEN, "logits", scale=scale)
    if config.fields.get("final_logit_softcapping"):
        model.add(ops.SoftCap(logits, config.factor("final_logit_softcapping")))
    return model.program(target.max_positions)


def _step(settings: Settings, target: Target) -> Program:
    config, model, vocab = settings.config, settings.builder(), settings.draft_vocab
    by_default = settings.speculators and _is_dspark(settings)
    rank = config.size("markov_rank", 256 if by_default else 0, least=0)
    config.require("markov_head_type", "vanilla", "gated")
    inputs, previous = (
        model.buffer("inputs", vocab + model.hidden),
        model.buffer("previous", rank or 1),
    )
    model.add(ops.HiddenStatesIn(inputs))
    if rank:
        model.add(ops.Embed("markov_head.markov_w1", previous))

    features = columns(model, inputs, vocab, model.hidden, "hidden")
    if rank:
        features = joined(model, "features", {HIDDEN: model.hidden, previous: rank})
    if config.flag("enable_confidence_head", by_default):
        source = features if config.flag("confidence_head_with_markov", True) else HIDDEN
        confidence = model.linear(
            "confidence_head.proj", {"": 1}, source, "confidence", bias=True, delicate=True
        )
        model.add(ops.HiddenStatesOut(confidence, None))
    role = published.logits_role(model, settings)
    logits = columns(model, inputs, 0, vocab, role)
    if rank and config.fields.get("markov_head_type") == "gated":
        gates = model.linear("markov_head.gate_proj", {"": rank}, features, "gates", bias=True)
        model.add(ops.Gate(gates, previous, ops.Activation.SIGMOID))
    if rank:
        model.linear(
            "markov_head.markov_w2", {"": vocab}, previous, role, epilogue=ops.Epilogue.ADD
        )
    published.spread_logits(model, logits)
    return model.program(target.max_positions)
