"""A model as every replica loads it, and what must match for two of them to answer alike."""

import json
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from qspec_llm.api.loading import cached_checkpoint, load_model
from qspec_llm.backends import Backend, cpu
from qspec_llm.checkpoint.reader import is_checkpoint
from qspec_llm.cluster.shipping import Shipment
from qspec_llm.core import machine
from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.matrix import Floats, Matrix, Weights
from qspec_llm.core.options import EngineOptions
from qspec_llm.engine.cache_size import CACHE_SHARE
from qspec_llm.engine.loop import Engine
from qspec_llm.models import build_program


@dataclass(frozen=True)
class SharedModel:
    source: str | Shipment
    """A name, for a model that each machine can load as it is."""
    options: EngineOptions
    vocab: int
    max_model_len: int

    @classmethod
    def of(cls, model: str, assets: ModelAssets, options: EngineOptions) -> Self:
        """`assets` come from `load_model`, which has quantized the model if it had to."""
        source: str | Shipment = model
        cached, path = cached_checkpoint(model, options.revision), Path(model).expanduser()
        if cached.exists():
            source = Shipment.of(cached)
        elif path.exists():
            source = Shipment.of(path) if is_checkpoint(path) else str(path.resolve())
        # An engine left to itself would fit this to its own free memory, and they must all agree.
        program = build_program(assets.config, options.max_model_len)
        longest = options.max_model_len or program.max_positions
        return cls(source, replace(options, max_model_len=longest), program.vocab, longest)

    def load(self) -> tuple[Engine, str]:
        """The engine and its identity. Engines with one identity give the same tokens."""
        source = self.source if isinstance(self.source, str) else self.source.local_folder()
        assets = load_model(str(source), self.options.revision)
        weights = _Hashed(assets.weights)
        engine = Engine.load(replace(assets, weights=weights), self._sized(assets))
        text = assets.text and vars(assets.text)
        weights.digest.update(json.dumps([assets.config, text], sort_keys=True).encode())
        longest = min(engine.max_model_len, engine.kv_cache_tokens + 1)
        return engine, (
            f"checkpoint {weights.digest.hexdigest()}, {self.options.precision}, {longest} tokens, "
            f"on {_kernels(engine.backend)} with QSpec {metadata.version('qspec-llm')}"
        )

    def _sized(self, assets: ModelAssets) -> EngineOptions:
        """Replicas that share a machine's cores share its memory in the same way."""
        options, longest = self.options, self.max_model_len
        if options.kv_cache_tokens or options.device == "cuda":
            return options
        share = CACHE_SHARE * min((options.threads or 1) / machine.usable_cores(), 1)
        fitting = share * machine.free_memory() / build_program(assets.config).kv_bytes_per_token
        if fitting < longest:
            return options  # The engine tries its own larger share, or says what is missing.
        return replace(options, kv_cache_tokens=int(min(fitting, options.max_num_seqs * longest)))


def _kernels(backend: Backend) -> str:
    """The CPU back end's own name holds its thread count, which changes no result."""
    if isinstance(backend, cpu.CpuBackend):
        return f"cpu ({cpu.chosen_instruction_set()})"
    return backend.name


class _Hashed:
    """Hashes weights as they are loaded, whatever kind of file they come from."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self.digest = xxhash.xxh3_128()

    def matrix(self, name: str, shape: tuple[int, int]) -> Matrix:
        matrix = self._weights.matrix(name, shape)
        self._add(matrix.permutation, matrix.input_scale, np.array([matrix.hadamard]))
        for run in matrix.runs:
            self._add(*run.arrays().values())
        return matrix

    def vector(self, name: str, length: int) -> Floats:
        self._add(vector := self._weights.vector(name, length))
        return vector

    def _add(self, *arrays: NDArray[Any] | None) -> None:
        for array in arrays:
            if array is not None:
                self.digest.update(np.ascontiguousarray(array).view(np.uint8).data)
