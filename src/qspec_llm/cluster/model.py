"""A model as every replica loads it, and what must match for two of them to answer alike."""

from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Self

from qspec_llm.api.engines import choose_drafter
from qspec_llm.api.loading import cached_checkpoint, load_model
from qspec_llm.checkpoint.native.format import is_checkpoint
from qspec_llm.cluster.shipping import Shipment
from qspec_llm.core import machine
from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.fingerprint import differences
from qspec_llm.core.model_ref import ModelRef
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.planes import check_planes
from qspec_llm.engine.cache.size import CACHE_SHARE
from qspec_llm.engine.loop import Engine
from qspec_llm.models import build_program
from qspec_llm.models.heads import is_head

Source = ModelRef | Shipment
"""A model that each machine can load as it is goes by its name, and any other is shipped."""


@dataclass(frozen=True)
class SharedModel:
    source: Source
    draft_source: Source | None
    options: EngineOptions
    vocab: int
    max_model_len: int

    @classmethod
    def of(cls, model: str, assets: ModelAssets, options: EngineOptions) -> Self:
        """`assets` come from `load_model`, which has quantized the model if it had to."""
        program = build_program(assets.config, options.max_model_len)
        check_planes(assets, program, options.planes)  # Here, so that it is made only once.
        source = _source(options.model_ref(model), assets, options.planes)
        options, draft_model = choose_drafter(assets, options)
        draft_source = _source(ModelRef(draft_model.name), draft_model) if draft_model else None
        # An engine left to itself would fit this to its own free memory, and they must all agree.
        longest = options.max_model_len or program.max_positions
        options = replace(options, max_model_len=longest)
        return cls(source, draft_source, options, program.vocab, longest)

    def load(self) -> tuple[Engine, str]:
        """Returns the engine and its identity. Engines with one identity give the same tokens.

        Drafts change no token, so the draft model is no part of it.
        """
        assets = _load(self.source)
        draft_model = None if self.draft_source is None else _load(self.draft_source)
        engine = Engine.load(assets, self._sized(assets, draft_model), draft_model)
        longest = min(engine.max_model_len, engine.kv_cache_tokens + 1)
        version = metadata.version("qspec-llm")  # Another release may read a grammar otherwise.
        return engine, f"{engine.fingerprint}, {longest} tokens with QSpec {version}"

    def _sized(self, *models: ModelAssets | None) -> EngineOptions:
        """Replicas that share a machine's cores share its memory in the same way."""
        options, longest = self.options, self.max_model_len
        if options.kv_cache_tokens or options.kv_cache_memory_bytes or options.device == "cuda":
            return options
        share = CACHE_SHARE * min((options.threads or 1) / machine.usable_cores(), 1)
        programs = (
            build_program(model.config) for model in models if model and not is_head(model.config)
        )
        per_token = sum(p.with_cache_bits(options.cache_bits).kv_bytes_per_token for p in programs)
        fitting = share * machine.free_memory() / per_token
        if fitting < longest:
            return options  # The engine tries its own larger share, or says what is missing.
        return replace(options, kv_cache_tokens=int(min(fitting, options.max_num_seqs * longest)))


def _source(model: ModelRef, assets: ModelAssets, planes: int = 1) -> Source:
    cached, path = cached_checkpoint(model), Path(model.name).expanduser()
    if cached.exists():
        return Shipment.of(cached, assets, planes)
    if not path.exists():
        return model
    return (
        Shipment.of(path, assets, planes) if is_checkpoint(path) else ModelRef(str(path.resolve()))
    )


def _load(source: Source) -> ModelAssets:
    return load_model(source) if isinstance(source, ModelRef) else source.load()


def how_identities_differ(first: str, second: str) -> str:
    """Takes two of the identities that `SharedModel.load` returns. The second is "here"."""
    (one, _, its_limits), (other, _, limits) = first.partition(", "), second.partition(", ")
    clauses = differences(one, other)
    if its_limits != limits:
        clauses.append(f"the context is {its_limits} there and {limits} here")
    return "; ".join(clauses)
