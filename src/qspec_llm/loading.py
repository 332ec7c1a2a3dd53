"""Finds a model by folder or hub id, and quantizes it on first use."""

import hashlib
import logging
import os
import re
from pathlib import Path

from qspec_llm.assets import ModelAssets
from qspec_llm.checkpoint import hub
from qspec_llm.checkpoint.files import read_json
from qspec_llm.checkpoint.format import VERSION
from qspec_llm.checkpoint.random_weights import RandomWeights
from qspec_llm.checkpoint.reader import is_checkpoint, read_checkpoint, read_description
from qspec_llm.checkpoint.transformers_folder import read_folder
from qspec_llm.errors import ModelError
from qspec_llm.models import build_program

log = logging.getLogger(__name__)


def cache_folder() -> Path:
    if chosen := os.environ.get("QSPEC_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qspec"


def load_model(model: str, revision: str | None = None) -> ModelAssets:
    """The model with quantized weights."""
    cached = cached_checkpoint(model, revision)
    if not cached.exists():
        source = open_model(model, revision)
        if source.quantization is not None:
            return source
        _quantize_once(source, cached)
    return read_checkpoint(cached, model)


def open_model(model: str, revision: str | None = None) -> ModelAssets:
    """The model as it is stored, quantized or not."""
    # An unsupported architecture is refused before its weights are fetched.
    build_program(read_config(model, revision))
    folder = _local(model) or hub.download(model, revision, hub.SMALL_FILES + hub.WEIGHT_FILES)
    if not folder.is_dir():
        raise ModelError(f"{model} is a file; name the folder that holds the model")
    return read_checkpoint(folder, model) if is_checkpoint(folder) else read_folder(folder, model)


def read_config(model: str, revision: str | None = None) -> dict[str, object]:
    """The config of a model, or a bare config.json."""
    path = _local(model) or hub.download(model, revision, hub.SMALL_FILES)
    if path.is_file():
        if path.suffix != ".json":
            raise ModelError(f"{model} is a file; name the folder that holds the model")
        return read_json(path)
    if is_checkpoint(path):
        return dict(read_description(path)["config"])
    return read_json(path / "config.json")


def random_model(model: str, revision: str | None = None) -> ModelAssets:
    config = read_config(model, revision)
    weights = RandomWeights(build_program(config).vocab)
    return ModelAssets(model, config, weights, None, {"method": "random"})


def cached_checkpoint(model: str, revision: str | None = None) -> Path:
    """Where the model's quantized form is kept. Working this out needs no network."""
    identity: list[object] = [model, revision or "main"]
    if folder := _local(model):
        files = sorted(
            p for p in folder.glob("*") if p.suffix in (".json", ".jinja", ".safetensors")
        )
        stamps = [(p.name, p.stat().st_size, p.stat().st_mtime_ns) for p in files if p.exists()]
        identity = [model := str(folder.resolve()), stamps]
    digest = hashlib.sha256(repr([VERSION, identity]).encode()).hexdigest()[:16]
    label = re.sub(r"[^\w.-]", "_", Path(model).name)[:64]
    return cache_folder() / f"{label}-{digest}"


def _local(model: str) -> Path | None:
    """The path, or None for a hub id."""
    if model and os.path.exists(path := os.path.expanduser(model)):  # noqa: PTH110, PTH111 (never raise)
        return Path(path)
    hub.check_hub_id(model)
    return None


def _quantize_once(source: ModelAssets, destination: Path) -> None:
    # Imported here to keep them out of the start-up of a model that is ready.
    from filelock import FileLock

    from qspec_llm.quantize.pipeline import QuantizeOptions, quantize

    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{destination}.lock"):
            if not destination.exists():
                log.warning("Quantizing %s once, into %s", source.name, destination)
                quantize(source, destination, QuantizeOptions())
    except OSError as error:
        raise ModelError(f"cannot use the cache ({error}); set QSPEC_CACHE to a folder") from None
