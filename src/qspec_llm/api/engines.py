"""The one place where a loaded model and the user's options become an engine."""

from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.options import EngineOptions
from qspec_llm.engine.loop import Engine


def open_engine(model: ModelAssets, options: EngineOptions) -> Engine:
    return Engine.load(model, options)
