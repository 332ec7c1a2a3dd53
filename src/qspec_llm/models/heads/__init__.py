"""Draft heads, with one file for each kind of checkpoint."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.draft_head import DraftHead
from qspec_llm.core.errors import ModelError
from qspec_llm.core.program import LAST_STREAMS, Program
from qspec_llm.core.published_head import BlockHead
from qspec_llm.models.heads import dflash, eagle3, fitted, published

PUBLISHED_KINDS = {"eagle3": eagle3, "dflash": dflash, "dspark": dflash}


def is_head(config: Mapping[str, Any]) -> bool:
    """Whether a checkpoint is a draft head, and not a model that can run alone."""
    return config.get("model_type") == fitted.MODEL_TYPE or is_published(config)


def is_published(config: Mapping[str, Any]) -> bool:
    """Whether it is a drafter that another tool trained, of a kind that QSpec runs or not."""
    return _published_name(config) is not None


def load_head(head: ModelAssets, model: ModelAssets, program: Program) -> DraftHead | BlockHead:
    """`program` is the model's. Raises ModelError if the head was made for another model."""
    kind = _published_kind(head.config) if is_published(head.config) else fitted
    loaded: DraftHead | BlockHead = kind.load(head, model, program)
    return loaded


def published_programs(config: Mapping[str, Any]) -> tuple[Program, ...]:
    """Returns programs that name every tensor that a published drafter can have, with its shape."""
    settings = published.Settings.of(config)
    return tuple(_published_kind(config).programs(settings, published.any_target(settings)))


def mtp_head(model: ModelAssets, program: Program) -> DraftHead | None:
    """The multi-token prediction head that is part of the model's own checkpoint, if any."""
    if program.head is None:
        return None
    layer = LAST_STREAMS if program.streams > 1 else program.layers
    return DraftHead("mtp", program.head, model.weights, (layer,))


def _published_name(config: Mapping[str, Any]) -> str | None:
    if published.SPECULATORS_TYPE in config:
        return str(config[published.SPECULATORS_TYPE])
    architectures = str(config.get("architectures")).lower()
    named = (name for name in ("dflash2", *PUBLISHED_KINDS) if name in architectures)
    # EAGLE-3's authors call theirs a LlamaForCausalLM.
    return next(named, "eagle3" if "draft_vocab_size" in config else None)


def _published_kind(config: Mapping[str, Any]) -> ModuleType:
    if (name := _published_name(config)) not in PUBLISHED_KINDS:
        raise ModelError(
            f"drafters of the kind {name!r:.80} are not supported; QSpec runs EAGLE-3, DFlash and "
            "DSpark, and `qspec train-draft` fits a head for any model"
        )
    return PUBLISHED_KINDS[name]
