"""What decides a job's answers beside its records. Each result holds a hash of it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import xxhash

from qspec_llm.api.loading import model_identity
from qspec_llm.checkpoint.store.sources import local_path
from qspec_llm.core.errors import ModelError
from qspec_llm.core.model_ref import ModelRef
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.params import SamplingParams, StructuredOutputsParams

FREE_OPTIONS = {
    "device",
    "draft",
    "draft_model",
    "spec_tokens",
    "max_num_seqs",
    "max_num_batched_tokens",
    "enable_prefix_caching",
    "disk_cache_gb",
    "gpu_memory_utilization",
    "kv_cache_tokens",
    "kv_cache_memory_bytes",
    "threads",
    "revision",
    "lora",
}
"""These options may differ on resuming: they change no answer, or else name the model."""
OTHER_SETTINGS = (
    "this was made with another model or other options (a model is another once its files have "
    "changed, or another release has quantized it again)"
)
PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty")
SAMPLING = ("max_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p", "seed")


def engine_settings(options: EngineOptions) -> dict[str, Any]:
    """An option at its default is left out, so that a job from before it existed still resumes."""
    chosen = {
        member.name: getattr(options, member.name)
        for member in fields(options)
        if member.name not in FREE_OPTIONS and getattr(options, member.name) != member.default
    }
    return {"precision": options.precision, "max_model_len": options.max_model_len, **chosen}


def sampling_settings(params: SamplingParams) -> dict[str, Any]:
    settings = {name: getattr(params, name) for name in (*SAMPLING, *PENALTIES, "ignore_eos")}
    settings["stop"] = params.stop or None
    for name in ("structured_outputs", "thinking_token_budget"):
        if (value := getattr(params, name)) is not None:
            settings[name] = value
    return settings


def form_values(structured: StructuredOutputsParams) -> dict[str, Any]:
    return {name: value for name, value in vars(structured).items() if value not in (None, False)}


def settings_hash(settings: Mapping[str, Any]) -> str:
    def as_text(structured: StructuredOutputsParams) -> str:
        """Keeps the order of a schema's keys, which is that of the answer's."""
        return json.dumps({name: value for name, value in vars(structured).items() if value})

    return xxhash.xxh32_hexdigest(json.dumps(settings, sort_keys=True, default=as_text).encode())


@dataclass(frozen=True)
class JobIdentity:
    """A job's settings and its models, which it knows by their contents and not by their names."""

    settings: Mapping[str, Any]
    model: ModelRef
    contents: Sequence[str]
    """The identity of the model, and then that of the embedding model if there is one."""
    embedding_model: str | None = None

    def digest(self, **further: object) -> str:
        return settings_hash({**self.settings, **further, "models": self.contents})

    @property
    def is_local(self) -> bool:
        return any(local_path(name) for name in (self.model.name, self.model.lora) if name)

    def check_unchanged(self) -> None:
        """Call it after loading the models by name, since a file may have been replaced since."""
        if model_contents(self.model, self.embedding_model) != self.contents:
            raise ModelError("the model's files changed while it was loading; run the job again")


def model_contents(model: ModelRef, embedding_model: str | None = None) -> list[str]:
    return [model_identity(each) for each in (model, embedding_model) if each]
