"""Finds a model by path or hub id, and imports it or quantizes it on first use.

`formats` is imported where it is used, to keep it out of the start-up of a model that is ready.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from qspec_llm import migration
from qspec_llm.checkpoint.files import changed_while_read, read_json
from qspec_llm.checkpoint.native.format import (
    CONVERTED_FROM,
    CORRECTIONS,
    SECOND_PLANE,
    is_checkpoint,
)
from qspec_llm.checkpoint.native.reader import (
    FormatVersionError,
    checking,
    read_checkpoint,
    read_description,
    text_assets,
)
from qspec_llm.checkpoint.native.second_plane import BothPlanes, find_fault
from qspec_llm.checkpoint.random_weights import DefaultRandomWeights
from qspec_llm.checkpoint.store import contents, hub, sources
from qspec_llm.checkpoint.store.cache import ModelCache, key_of
from qspec_llm.checkpoint.store.entry import CacheEntry, Commits, Origin
from qspec_llm.checkpoint.store.sources import Location, Sources
from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.errors import ModelError
from qspec_llm.core.model_ref import ModelRef
from qspec_llm.core.planes import check_planes
from qspec_llm.models import build_program

log = logging.getLogger(__name__)


def load_model(model: ModelRef | str) -> ModelAssets:
    """Returns the model with quantized weights."""
    model = ModelRef.of(model)
    if entry := find_entry(model):
        return read_entry(entry, model)
    return import_or_quantize(model, pinned_commits(model))


def open_model(model: ModelRef | str) -> ModelAssets:
    """Returns the model as it is stored, with every header checked against its config."""
    model = ModelRef.of(model)
    return _open(model, sources.find(model, pinned_commits(model)))


def model_identity(model: ModelRef | str) -> str:
    """Returns a hash of what runs for this name. The model is quantized first if need be."""
    return load_model(model).identity()


def read_config(model: ModelRef | str) -> dict[str, object]:
    """Reads the config of a model, or a bare config.json."""
    from qspec_llm.api import formats

    return formats.config_at(locate(model))


def locate(model: ModelRef | str) -> Path:
    """Returns a file, or a folder with at least the small files. An adapter gives its base's."""
    model = ModelRef.of(model)
    return sources.find(model, pinned_commits(model)).base.path


def random_model(model: ModelRef | str) -> ModelAssets:
    config, name = read_config(model), ModelRef.of(model).name
    weights = partial(DefaultRandomWeights, build_program(config))
    return ModelAssets(name, config, weights(), None, {"method": "random"}, partial(weights, 2))


def find_entry(model: ModelRef) -> CacheEntry | None:
    """Returns the checkpoint in the cache that is the model as it is now. It needs no network."""
    cache, files = ModelCache(), sources.local_files(model)
    entries = migration.entries_of(cache, model)
    for entry in entries:
        if entry.is_note:
            return None
        _refuse_other_formats(entry)
        current = migration.upgraded_entry(cache, entry, model, files)
        if current and current.was_made_from(files):
            return current
    moved = None if entries else cache.adopt_moved(model, files)
    return moved and migration.upgraded_entry(cache, moved, model, files)


def cached_checkpoint(model: ModelRef | str) -> Path:
    """Returns the folder in which the model's quantized form is, or else will be."""
    entry = find_entry(model := ModelRef.of(model))
    return entry.path if entry else ModelCache().free_folder(model)


def pinned_commits(model: ModelRef) -> Commits:
    """A hub model stays at the commits at which it was first used, until it is pulled."""
    entries = ModelCache().entries_of(model)
    return entries[0].origin.commits if entries else Commits()


def _refuse_other_formats(entry: CacheEntry) -> None:
    try:
        read_description(entry.path)
    except FormatVersionError:
        raise
    except ModelError:
        return  # Damage is reported if the entry is used, and does not keep it from being replaced.


def read_entry(
    entry: CacheEntry, model: ModelRef, repair: Callable[[ModelError], None] | None = None
) -> ModelAssets:
    """`repair` hears of a second plane that is missing or damaged. By default, that is made."""
    stored = read_checkpoint(entry.path, model.name, entry.advice)
    with checking(entry.path, entry.advice):
        if fixed := entry.corrections or read_json(entry.path / CORRECTIONS, optional=True):
            text = text_assets(fixed["text"]["tokenizer_json"], fixed["text"], entry.path)
            stored = replace(stored, config=fixed["config"], text=text)
    commit = entry.origin.commit
    if commit and hub.commit_at_hand(model.name, model.revision) not in (None, commit):
        message = "Another commit of %s has been fetched since; `qspec pull` takes the newest"
        log.warning(message, model.name)
    repair = repair or partial(_make_second_plane, entry, model)
    return _with_second_plane(stored, entry.path, repair)


def _with_second_plane(
    stored: ModelAssets, folder: Path, repair: Callable[[ModelError], None]
) -> ModelAssets:
    if CONVERTED_FROM in (stored.quantization or {}):
        return stored  # As in any import, the halves of its 8-bit codes are the two planes.
    both = partial(BothPlanes, stored, folder, repair)
    return replace(stored, both_planes=both, second_plane_identity=lambda: both().identity())


def _open(model: ModelRef, found: Sources) -> ModelAssets:
    from qspec_llm.api import formats

    formats.check_supported(found)
    found.fetch_weights()
    if is_checkpoint(folder := found.base.path):
        stored = migration.upgraded_checkpoint(read_checkpoint(folder, model.name), folder)
        return _with_second_plane(stored, folder, partial(_find_second_plane, found.base))
    stamps = contents.stamps(files := found.files())
    source = formats.open_foreign(found, model.name)
    if contents.stamps(found.files()) != stamps:  # The config may be of other weights.
        raise changed_while_read(model.name)
    identity = partial(ModelCache().digest, files, stamps)
    return replace(source, identity=identity, permissions=contents.permissions(files))


def import_or_quantize(model: ModelRef, commits: Commits, planes: int | None = None) -> ModelAssets:
    """With `planes`, the model is an update, which is read whole before it replaces anything."""
    from qspec_llm.api import formats

    cache, files = ModelCache(), sources.local_files(model)
    stamps, found = contents.stamps(files), sources.find(model, commits)
    source, origin = _open(model, found), Origin(**found.commits._asdict(), stamps=stamps)
    if source.quantization is not None:
        formats.report_conversions(source)
        if planes:
            check_planes(source, build_program(source.config), planes)
        if not formats.is_converted_once(source):
            if planes:
                formats.read_whole(source)
            _record_import(cache, model, found, insist=bool(planes))
            return source

    with cache.lock(key_of(model)):
        entry = find_entry(model)  # Another run may have just made it.
        if entry is None or (planes and entry.origin.commits != found.commits):
            verb = "Quantizing" if source.quantization is None else "Converting"
            log.warning("%s %s once, into %s", verb, model.name, cache.free_folder(model))
            origin = replace(origin, digest=contents.digest_unchanged(files, stamps))
            with cache.adding(model, origin) as folder:
                _write_entry(source, folder, planes)
            entry = cache.entries_of(model)[0]
        return read_entry(entry, model)


def _write_entry(source: ModelAssets, folder: Path, planes: int | None) -> None:
    from qspec_llm.quantize import conversion, pipeline, second_plane

    if source.quantization is not None:
        conversion.save_converted(source, folder)
        return
    pipeline.quantize(source, folder, pipeline.QuantizeOptions())
    if planes == 2:
        second_plane.add_second_plane(source, folder, "run the command again")


def _record_import(cache: ModelCache, model: ModelRef, found: Sources, insist: bool) -> None:
    """A hub model gets a note of its commit. Entries made from its earlier files are removed."""
    held, on_hub = migration.entries_of(cache, model), found.base.snapshot is not None
    recorded = [(entry.is_note, entry.origin.commits) for entry in held]
    if recorded == ([(True, found.commits)] if on_hub else []):
        return
    # The model runs from its own files, so a read-only cache need not stop it.
    with suppress(*([] if insist else [ModelError])), cache.lock(key_of(model)):
        if on_hub:
            weights = [file for file in found.files() if file.suffix in hub.DATA_SUFFIXES]
            size, path = sum(file.stat().st_size for file in weights), str(found.base.path)
            cache.add_note(model, Origin(commit=found.commits.commit, path=path, size_bytes=size))
        else:
            cache.remove_others(model, None)


def _make_second_plane(entry: CacheEntry, model: ModelRef, fault: ModelError) -> None:
    from qspec_llm.quantize.second_plane import add_second_plane

    with ModelCache().lock(key_of(model)):
        if find_fault(entry.path) is None:
            return  # Another run has just made it.
        if entry.has_second_plane:
            log.warning("%s; making it again", fault)
        else:
            log.warning("Making the second plane of %s once, in %s", model.name, entry.path)
        try:
            source = _open(model, sources.find(model, entry.origin.commits))
        except ModelError as error:
            raise ModelError(f"a second plane is made from the original weights: {error}") from None
        add_second_plane(source, entry.path, entry.advice)


def _find_second_plane(checkpoint: Location, fault: ModelError) -> None:
    """A published checkpoint's second plane is fetched only when a w8 precision needs it."""
    if checkpoint.snapshot and not (checkpoint.path / SECOND_PLANE).exists():
        checkpoint.snapshot.fetch_weights(lambda names: [SECOND_PLANE])
        if (checkpoint.path / SECOND_PLANE).exists():
            return
    place = "FOLDER" if checkpoint.snapshot else checkpoint.path
    raise ModelError(
        f"w8a16 and w8a8 need a second plane, and {fault}; make it from the unquantized model "
        f"with `qspec quantize MODEL -o {place} --planes 2`, or use a w4 precision"
    ) from None
