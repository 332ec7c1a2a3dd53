"""The one place where a loaded model and the user's options become an engine."""

import logging

from qspec_llm.api.loading import load_model
from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.options import EngineOptions
from qspec_llm.engine.loop import Engine

log = logging.getLogger(__name__)


def open_engine(model: ModelAssets, options: EngineOptions) -> Engine:
    return Engine.load(model, options, load_draft_model(options))


def load_draft_model(options: EngineOptions) -> ModelAssets | None:
    """The `revision` is the main model's, and does not apply here."""
    if options.draft_model is None:
        return None
    if not options.draft_spec.allows("model"):
        log.warning(
            "The draft model %s is not loaded, since draft is %s; auto and model use it",
            options.draft_model,
            options.draft,
        )
        return None
    return load_model(options.draft_model)
