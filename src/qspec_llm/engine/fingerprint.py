"""Works out a model's fingerprint from its files' hashes, with no weights read."""

import functools
import json
from collections.abc import Callable

import numpy as np
import xxhash

from qspec_llm.backends import Backend, DeviceBackend, runs_on_gpu
from qspec_llm.backends.cpu.backend import CpuBackend
from qspec_llm.backends.cuda import interpreting
from qspec_llm.backends.cuda.driver import find_gpu
from qspec_llm.core import arithmetic, machine
from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.fingerprint import Fingerprint
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.program import Program
from qspec_llm.models import build_program


def fingerprint_of(model: ModelAssets, options: EngineOptions) -> str:
    """Returns the fingerprint that an engine will have, unless its GPU fails the self-check."""
    program = build_program(model.config, options.max_model_len)
    on_host = "reference" if options.device == "reference" else "cpu"
    return _deferred(model, options, program, "cuda" if runs_on_gpu(options.device) else on_host)()


def deferred_fingerprint(
    model: ModelAssets, options: EngineOptions, backend: Backend
) -> Callable[[], str]:
    """The first use of an imported model reads all its files to hash them, so that waits."""
    on_host = "cpu" if isinstance(backend, CpuBackend) else "reference"
    device = "cuda" if isinstance(backend, DeviceBackend) else on_host
    return _deferred(model, options, backend.program, device)


def _deferred(
    model: ModelAssets, options: EngineOptions, program: Program, device: str
) -> Callable[[], str]:
    # A cache entry's config and text may have been corrected since its weights were hashed.
    identity, config, text = model.identity, model.config, model.text
    second_plane = model.second_plane_identity() if options.planes == 2 else ""

    @functools.cache
    def fingerprint() -> str:
        settings = text and vars(text) | {"tokenizer_json": _short_hash(text.tokenizer_json)}
        contents = json.dumps([identity(), config, settings], sort_keys=True)
        ropes = (np.array([rope.scale, *rope.frequencies], "<f4") for rope in program.ropes)
        parts = Fingerprint(
            xxhash.xxh3_64_hexdigest(contents.encode()),
            second_plane,
            options.precision,
            options.kv_cache_dtype,
            xxhash.xxh32_hexdigest(b"".join(rope.tobytes() for rope in ropes)),
            _arithmetic(device),
        )
        return str(parts)

    return fingerprint


def _arithmetic(device: str) -> str:
    """Only the CPU's kernels are held to the same bits on every machine and in every release."""
    if device == "cpu":
        return f"cpu{arithmetic.VERSION}"
    from importlib.metadata import distributions  # It is slow to import.

    packages = ("numpy",) if device == "reference" else ("torch", "triton")
    versions = [d.version for name in ("qspec-llm", *packages) for d in distributions(name=name)]
    on_host = device == "reference" or interpreting()
    processor = machine.processor_name() if on_host else find_gpu().name
    return f"{device}.{_short_hash(repr([processor, versions]))[:8]}"


def _short_hash(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())
