"""A model as it was found, wherever it came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from qspec_llm.core.matrix import Weights


@dataclass(frozen=True)
class TextAssets:
    tokenizer_json: str
    chat_template: str | None = None
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    """The variables that a template may use, such as bos_token."""
    eos_token_ids: tuple[int, ...] = ()


@dataclass(frozen=True)
class ModelAssets:
    name: str
    config: Mapping[str, Any]
    """As in a transformers config.json."""
    weights: Weights
    text: TextAssets | None
    quantization: Mapping[str, Any] | None
    """How the weights were made; None when they are not quantized."""
