"""The options of an engine. Each is a keyword of `LLM` and a flag of the commands."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from qspec_llm.core import checks
from qspec_llm.core.errors import InputError

DEVICES = ("auto", "cpu", "cuda", "reference")
PRECISIONS = {"w4a16": 16, "w4a8": 8, "w4a4": 4}
MAX_SPEC_TOKENS = 32


@dataclass(frozen=True)
class DraftSpec:
    """Which drafts may be made."""

    name: str
    auto: bool = False
    bits: int | None = None
    sparse: bool = False
    lookup: bool = False

    @property
    def has_pass(self) -> bool:
        return self.bits is not None or self.sparse

    @classmethod
    def parse(cls, name: object) -> Self:
        parts = name.split("+") if isinstance(name, str) else [""]
        if parts in (["auto"], ["off"]):
            return cls(parts[0], auto=parts == ["auto"])
        chosen = set(parts)
        if (
            len(chosen) < len(parts)
            or not chosen <= {"a4", "a8", "sparse", "lookup"}
            or chosen >= {"a4", "a8"}
        ):
            raise InputError(
                f"draft {name!r:.80} is not valid: use auto, off, a4, a8, sparse or lookup, or "
                "join sparse, lookup and one of a4 and a8 with +, as in a8+sparse"
            )
        bits = 4 if "a4" in chosen else 8 if "a8" in chosen else None
        return cls("+".join(parts), False, bits, "sparse" in chosen, "lookup" in chosen)


def option(default: object, description: str) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    device: str = option("auto", "auto, cpu, cuda or reference.")
    precision: str = option("w4a16", "The pass whose output you get: w4a16, w4a8 or w4a4.")
    draft: str = option("auto", "auto, off, a4, a8, sparse, lookup, or several joined by +.")
    spec_tokens: int | None = option(None, "Drafts a round. By default the engine chooses.")
    max_model_len: int | None = option(None, "The most tokens in a prompt and its answer.")
    max_num_seqs: int = option(64, "The most sequences that run at once.")
    max_num_batched_tokens: int = option(512, "The most rows in one pass.")
    enable_prefix_caching: bool = option(True, "Reuse the cache of prompts that start alike.")
    gpu_memory_utilization: float = option(0.9, "The share of GPU memory to use.")
    revision: str | None = option(None, "The branch, tag or commit of a hub model.")
    kv_cache_tokens: int | None = option(None, "The cache's size. By default, from free memory.")
    threads: int | None = option(None, "By default, one for each core that may be used.")

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        known = [member.name for member in fields(cls)]
        if unknown := sorted(keywords.keys() - known):
            raise InputError(f"unknown option {unknown[0]}; the options are {', '.join(known)}")
        return cls(**keywords)

    def __post_init__(self) -> None:
        checks.one_of("device", self.device, DEVICES)
        checks.one_of("precision", self.precision, PRECISIONS)
        DraftSpec.parse(self.draft)
        checks.integer("max_num_seqs", self.max_num_seqs, 1, 2**16)
        checks.integer("max_num_batched_tokens", self.max_num_batched_tokens, 1, 2**16)
        checks.flag("enable_prefix_caching", self.enable_prefix_caching)
        checks.number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above=True)
        for name, low, high in (
            ("spec_tokens", 1, MAX_SPEC_TOKENS),
            ("max_model_len", 2, 2**24),
            ("kv_cache_tokens", 16, 2**28),
            ("threads", 1, 1024),
        ):
            if getattr(self, name) is not None:
                checks.integer(name, getattr(self, name), low, high)
        if not isinstance(self.revision, str | None):
            raise InputError(f"revision must be a string, got {self.revision!r:.80}")
