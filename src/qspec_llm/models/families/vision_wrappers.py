"""Vision models that put images into an ordinary text model's input, and change nothing else."""

from functools import partial

from qspec_llm.core.assets import TEXT_MODEL_TYPE
from qspec_llm.core.program import Program
from qspec_llm.models.config import Config
from qspec_llm.models.families.llama import llama
from qspec_llm.models.families.mistral import mistral
from qspec_llm.models.families.qwen2 import qwen2
from qspec_llm.models.families.qwen3 import qwen3, qwen3_moe

TEXT_MODELS = {
    "llama": llama,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
}
SIZES = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
OMITTED = {
    "llama": SIZES | {"intermediate_size": 11008, "vocab_size": 32000},
    "mistral": SIZES | {"intermediate_size": 14336, "vocab_size": 32000, "num_key_value_heads": 8},
}
"""A published `text_config` may leave out whatever is its type's default in transformers."""
USUAL_TEXT_MODELS = {
    **dict.fromkeys(("llava", "llava_next", "idefics3", "smolvlm"), "llama"),
    **dict.fromkeys(("llava_onevision", "internvl"), "qwen2"),
}


def wrapped(usual: str, config: Config, max_model_len: int | None) -> Program:
    config.require(TEXT_MODEL_TYPE, *TEXT_MODELS)
    kind = config.fields.get(TEXT_MODEL_TYPE, usual)
    return TEXT_MODELS[kind](config.with_defaults(**OMITTED.get(kind, {})), max_model_len)


TYPES = {kind: partial(wrapped, usual) for kind, usual in USUAL_TEXT_MODELS.items()}
