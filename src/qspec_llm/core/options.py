"""The options of an engine. Each is a keyword of `LLM` and a flag of the commands."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Self

from qspec_llm.core import checks
from qspec_llm.core.errors import InputError
from qspec_llm.core.model_ref import ModelRef

if TYPE_CHECKING:  # It brings NumPy, which `qspec --help` does without.
    from qspec_llm.core.assets import TextAssets

DEVICES = ("auto", "cpu", "cuda", "reference")
PRECISIONS = {"w4a16": 16, "w4a8": 8, "w4a4": 4, "w8a16": 16, "w8a8": 8}
"""Each precision, and the bits of its activations."""
KV_CACHE_TYPES = {"auto": 16, "int8": 8}
GENERATION_CONFIGS = ("auto", "vllm")
MAX_SPEC_TOKENS = 32
MAX_DISK_CACHE_GB = 100_000
DRAFTS = ("a4", "a8", "sparse", "lookup", "model", "mtp", "w4")


@dataclass(frozen=True)
class DraftSpec:
    """The drafters that speculative decoding may use."""

    parts: frozenset[str]

    @property
    def auto(self) -> bool:
        return "auto" in self.parts

    def allows(self, *names: str) -> bool:
        """Whether any of these may be used."""
        return self.auto or not self.parts.isdisjoint(names)

    @classmethod
    def parse(cls, name: object) -> Self:
        listed = name.split("+") if isinstance(name, str) else [""]
        parts = frozenset(listed)
        joinable = len(parts) == len(listed) and parts <= set(DRAFTS) and not parts >= {"a4", "a8"}
        if not joinable and name not in ("auto", "off"):
            raise InputError(
                f"draft {name!r:.80} is not valid: use auto, off or one of {', '.join(DRAFTS)}, or "
                "join several with +, as in a8+sparse, but not a4 with a8"
            )
        return cls(parts)


def option(default: object, description: str) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    device: str = option(
        "auto", "cpu, cuda, or reference for slow NumPy. auto takes a GPU that passes a self-check."
    )
    precision: str = option("w4a16", f"The pass whose output you get: {', '.join(PRECISIONS)}.")
    draft: str = option("auto", f"auto, off, {', '.join(DRAFTS)}, or several joined by +.")
    draft_model: str | None = option(
        None, "A model or head to draft with, auto for the best known, or none."
    )
    lora: str | None = option(None, "A PEFT adapter's folder or hub id, merged before quantizing.")
    spec_tokens: int | None = option(
        None, f"Up to {MAX_SPEC_TOKENS} drafts a round. By default the engine chooses."
    )
    max_model_len: int | None = option(
        None,
        "The most tokens in a prompt and its answer. "
        "By default the model's, or what the default KV cache holds.",
    )
    max_num_seqs: int = option(64, "The most sequences that run at once.")
    max_num_batched_tokens: int = option(
        512, "The most rows in one pass. With fewer, a new prompt pauses other answers less."
    )
    enable_prefix_caching: bool = option(True, "Reuse the cache of prompts that start alike.")
    disk_cache_gb: float | None = option(
        None, "Keep the prefix cache on disk too, up to this size. It holds what users wrote."
    )
    gpu_memory_utilization: float = option(0.9, "The share of GPU memory to use.")
    revision: str | None = option(None, "The branch, tag or commit of a hub model.")
    kv_cache_tokens: int | None = option(
        None, "The KV cache's size. By default up to half of the free memory, taken as it is used."
    )
    kv_cache_memory_bytes: int | None = option(None, "The same in bytes, as in vLLM.")
    kv_cache_dtype: str = option(
        "auto", "auto (16-bit), or int8, which takes half the memory and changes answers a little."
    )
    threads: int | None = option(None, "By default, one for each usable physical core.")
    generation_config: str = option(
        "auto", "Sampling settings that a request leaves out: auto, the model's; vllm, neutral."
    )

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        known = [member.name for member in fields(cls)]
        if unknown := sorted(keywords.keys() - known):
            raise InputError(f"unknown option {unknown[0]}; the options are {', '.join(known)}")
        return cls(**keywords)

    @property
    def draft_spec(self) -> DraftSpec:
        return DraftSpec.parse(self.draft)

    @property
    def planes(self) -> int:
        return 2 if self.precision.startswith("w8") else 1

    @property
    def cache_bits(self) -> int:
        return KV_CACHE_TYPES[self.kv_cache_dtype]

    def model_ref(self, model: str) -> ModelRef:
        return ModelRef(model, self.revision, self.lora)

    def sampling_defaults(self, text: "TextAssets") -> dict[str, Any]:
        """Returns keywords of SamplingParams, for the settings that a caller leaves out."""
        return dict(text.sampling_defaults) if self.generation_config == "auto" else {}

    def __post_init__(self) -> None:
        checks.one_of("generation_config", self.generation_config, GENERATION_CONFIGS)
        checks.one_of("device", self.device, DEVICES)
        checks.one_of("precision", self.precision, PRECISIONS)
        checks.one_of("kv_cache_dtype", self.kv_cache_dtype, KV_CACHE_TYPES)
        self._check_location("draft_model")
        self._check_location("lora")
        self._check_draft()
        checks.integer("max_num_seqs", self.max_num_seqs, 1, 2**16)
        checks.integer("max_num_batched_tokens", self.max_num_batched_tokens, 1, 2**16)
        checks.flag("enable_prefix_caching", self.enable_prefix_caching)
        self._check_disk_cache()
        checks.number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above=True)
        for name, low, high in (
            ("spec_tokens", 1, MAX_SPEC_TOKENS),
            ("max_model_len", 2, 2**24),
            ("kv_cache_tokens", 16, 2**28),
            ("kv_cache_memory_bytes", 1, 2**48),
            ("threads", 1, 1024),
        ):
            if getattr(self, name) is not None:
                checks.integer(name, getattr(self, name), low, high)
        if self.kv_cache_tokens and self.kv_cache_memory_bytes:
            raise InputError("give only one of kv_cache_tokens and kv_cache_memory_bytes")
        if not isinstance(self.revision, str | None):
            raise InputError(f"revision must be a string, got {self.revision!r:.80}")

    def _check_location(self, name: str) -> None:
        value = getattr(self, name)
        if isinstance(value, os.PathLike):
            object.__setattr__(self, name, os.fspath(value))
        elif value == "" or not isinstance(value, str | None):
            raise InputError(f"{name} must be a hub id or a path, got {value!r:.80}")

    def _check_disk_cache(self) -> None:
        if self.disk_cache_gb is not None:
            checks.number("disk_cache_gb", self.disk_cache_gb, 0, MAX_DISK_CACHE_GB)
        if self.disk_cache_gb and not self.enable_prefix_caching:
            raise InputError(
                "disk_cache_gb keeps the prefix cache, so it needs enable_prefix_caching"
            )

    def _check_draft(self) -> None:
        if "w4" in self.draft_spec.parts and self.planes == 1:
            raise InputError(
                f"draft {self.draft} reads the first of two planes, and {self.precision} reads no "
                "more than that, so it would save nothing; use it with precision w8a16 or w8a8"
            )
        if "model" in self.draft_spec.parts and self.draft_model is None:
            raise InputError(
                f"draft {self.draft} needs a smaller model to draft with; "
                "name one with --draft-model (draft_model in Python)"
            )
