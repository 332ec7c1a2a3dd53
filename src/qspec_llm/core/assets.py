"""A model as it was found, wherever it came from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from qspec_llm.core.matrix import Weights

ROPE_GAIN = "gguf_attn_factor"
"""A RoPE setting that transformers has no name for: a factor on the scale of any rotation."""
GGUF_MATRICES = "gguf_matrices"
"""This config field says that matrices are split and joined as llama.cpp's converter does it."""
MLX_STREAMS = (
    "whose converters do not say which of its norms they have shifted by one; use the original "
    "model, its FP8 version or a GGUF file"
)
TEXT_MODEL_TYPE = "text_model_type"
"""This config field names the text model of a wrapper that may hold one of any family."""
NGRAM_SEPARATOR = "ngram_eos_token_id"
"""N-grams end at the text model's own `eos_token_id`, whatever its wrapper says."""


@dataclass(frozen=True)
class TextAssets:
    tokenizer_json: str
    chat_template: str | None = None
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    """The variables that a template may use, such as bos_token."""
    eos_token_ids: tuple[int, ...] = ()
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)
    """The model's own settings, as valid keywords of SamplingParams."""
    suppress_tokens: tuple[int, ...] = ()
    """The model must never generate these ids, whatever a request asks."""
    begin_suppress_tokens: tuple[int, ...] = ()
    """An answer must not begin with one of these ids."""


@dataclass(frozen=True)
class ModelAssets:
    name: str
    config: Mapping[str, Any]
    """The fields of a transformers config.json."""
    weights: Weights
    text: TextAssets | None
    quantization: Mapping[str, Any] | None
    """How the weights were made; None when they are not quantized."""
    both_planes: Callable[[], Weights] | None = None
    """Gives the weights with their second plane, which it may have to make first."""
    identity: Callable[[], str] = str
    """Gives a hash of the contents of the model's files. It is empty for a model with no files."""
    adapter: str | None = None
    """Names the adapter that is merged into unquantized weights as they are read."""
    permissions: int = 0o777
    """A checkpoint made from the model gets no other mode bits, so a private model stays so."""
    second_plane_identity: Callable[[], str] = str
    """Gives a hash of a second plane that `identity` does not cover, and may have to make it."""


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The text model's fields. Where a multimodal model wraps it, the outer fields win."""
    inner = config.get("text_config")
    if not isinstance(inner, dict):
        return dict(config)
    if inner.get("ple_layer_ids"):
        inner = {NGRAM_SEPARATOR: inner.get("eos_token_id")} | inner
    outer = {k: v for k, v in config.items() if v is not None and k != "text_config"}
    kind = inner.get("model_type")
    if kind is not None and not str(kind).startswith(str(outer.get("model_type"))):
        outer[TEXT_MODEL_TYPE] = kind
        if inner.get("tie_word_embeddings"):  # Such a wrapper ties them if either says so.
            outer["tie_word_embeddings"] = True
    return inner | outer
