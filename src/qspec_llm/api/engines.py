"""The one place where a loaded model and the user's options become an engine."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from qspec_llm.api.draft_choice import warn_of_attached, with_draft_model
from qspec_llm.api.loading import load_model
from qspec_llm.backends import runs_on_gpu
from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.errors import ModelError
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.pooling import POOLING, has_head
from qspec_llm.engine.loop import Engine
from qspec_llm.engine.speculation.lookup import DraftFunction
from qspec_llm.models import build_program
from qspec_llm.models.heads import is_head, load_head
from qspec_llm.text.vocabulary import check_same_tokens

log = logging.getLogger(__name__)


def open_engine(
    model: ModelAssets,
    options: EngineOptions,
    *,
    must_generate: bool = True,
    proposer: DraftFunction | None = None,
) -> Engine:
    if must_generate:
        check_generates(model.name, model.config)
    elif POOLING in model.config:
        options = for_embedding(options)
    if proposer is not None:  # It takes lookup's place, and no other drafter is loaded.
        return Engine.load(model, replace(options, draft="lookup"), proposer=proposer)
    return Engine.load(model, *choose_drafter(model, options))


def choose_drafter(
    model: ModelAssets, options: EngineOptions, load: Callable[[str], ModelAssets] = load_model
) -> tuple[EngineOptions, ModelAssets | None]:
    """A drafter that was only attached must never keep its model from running."""
    chosen = with_draft_model(model, options)
    try:
        if draft_model := load_draft_model(chosen, load):
            if is_head(draft_model.config):
                load_head(draft_model, model, build_program(model.config))
                if options.draft_model is None and runs_on_gpu(options.device):
                    raise ModelError("a draft head runs only on the CPU, with --device cpu")
            check_same_tokens(model, draft_model)
    except ModelError as error:
        if options.draft_model is not None:
            raise
        warn_of_attached(model.name, error)
        return options, None
    return chosen, draft_model


def for_embedding(options: EngineOptions) -> EngineOptions:
    """An embedding model is small, and leaves the GPU to the model that it often serves with."""
    return replace(options, device="cpu") if options.device == "auto" else options


def check_generates(name: str, config: Mapping[str, Any]) -> None:
    if not has_head(config):
        raise ModelError(f"{name} is an embedding model with no output head, so it cannot generate")


def load_draft_model(
    options: EngineOptions, load: Callable[[str], ModelAssets] = load_model
) -> ModelAssets | None:
    """The `revision` and `lora` are the main model's, and do not apply here."""
    if options.draft_model is None:
        return None
    if not options.draft_spec.allows("model"):
        log.warning(
            "The draft model %s is not loaded, since draft is %s; auto and model use it",
            options.draft_model,
            options.draft,
        )
        return None
    return load(options.draft_model)
