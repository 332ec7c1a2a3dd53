"""The commands that fetch, list, delete and describe models."""

import json
import sys
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from qspec_llm.checkpoint.store.cache import DRAFTERS, ModelCache, model_of
from qspec_llm.checkpoint.store.drafters import Drafters
from qspec_llm.checkpoint.store.entry import Origin
from qspec_llm.checkpoint.store.prefixes import PrefixFolder
from qspec_llm.cli.flags import Json, Lora, Model, Planes, Revision
from qspec_llm.core import checks
from qspec_llm.core.errors import InputError
from qspec_llm.core.model_ref import ModelRef
from qspec_llm.core.options import PRECISIONS, EngineOptions
from qspec_llm.core.terminal import say, show, size_text, table_text


def pull(
    model: Model,
    revision: Revision = None,
    lora: Lora = None,
    planes: Planes = 1,
    draft_model: Annotated[
        str | None,
        typer.Option(help="Also fetch this drafter, or auto's, for later runs. none detaches it."),
    ] = None,
) -> None:
    """Fetch and quantize a model now, or bring it up to date."""
    from qspec_llm.cli.cache import pull_model

    pull_model(
        ModelRef(model, revision, lora), checks.integer("--planes", planes, 1, 2), draft_model
    )


def list_models(as_json: Json = False) -> None:
    """List the models in the cache, with their sizes."""
    cache = ModelCache()
    rows = _listing(cache)
    if as_json:
        print(json.dumps(rows, indent=2))
    elif rows:
        show(_as_table(rows), sys.stdout)
    else:
        say(f"{cache.folder} holds no models; qspec pull MODEL fetches one")


def remove(
    model: Annotated[
        str | None, typer.Argument(help="A model, or the id of one entry.", show_default=False)
    ] = None,
    revision: Annotated[str | None, typer.Option(help="Only the entries of this revision.")] = None,
    lora: Annotated[str | None, typer.Option(help="Only the entries with this adapter.")] = None,
    disk_cache: Annotated[
        bool, typer.Option("--disk-cache", help="Clear the prefix cache on disk, of all models.")
    ] = False,
) -> None:
    """Delete a model from the cache. Its own files are never touched."""
    if disk_cache == (model is not None) or (disk_cache and (revision or lora)):
        raise InputError("give either a model, or --disk-cache to clear all models' prefix cache")
    if model is None:
        folder = PrefixFolder()
        say(f"Removed {size_text(folder.clear())} of cached prefixes from {folder.path}")
        return
    from qspec_llm.cli.cache import remove_model

    remove_model(ModelRef(model, revision, lora))


def info(
    model: Annotated[
        str | None, typer.Argument(help="A hub id, a folder, a GGUF file or a config.json.")
    ] = None,
    batch: Annotated[int, typer.Option(help="Sequences to size the memory for.")] = 1,
    context: Annotated[
        int | None,
        typer.Option("--context", "--max-model-len", help="Tokens in each. By default, the most."),
    ] = None,
    precision: Annotated[str, typer.Option(help=f"One of {', '.join(PRECISIONS)}.")] = "w4a16",
    kv_cache_dtype: Annotated[str, typer.Option(help="auto (16-bit) or int8.")] = "auto",
    revision: Revision = None,
    lora: Lora = None,
    as_json: Json = False,
) -> None:
    """Show the machine, the kernels chosen, and a model's format and memory needs."""
    from qspec_llm.cli.info import as_text, info_report

    options = EngineOptions(
        precision=precision, kv_cache_dtype=kv_cache_dtype, revision=revision, lora=lora
    )
    report = info_report(model, options, batch, context)
    print(json.dumps(report, indent=2) if as_json else as_text(report))


def _listing(cache: ModelCache) -> list[dict[str, Any]]:
    """A drafter has a row of its own if it takes up room, or if its model has no entry."""
    rows, shown = [], set()
    for entry in cache.entries():
        drafters = Drafters(model) if (model := model_of(entry)) else None
        shown.add(drafters and drafters.id)
        rows.append(
            _row(entry.origin, entry.id, entry.path, entry.size_bytes)
            | {"path": str(entry.weights), "in_cache": not entry.is_note}
            | {
                "second_plane": entry.has_second_plane,
                "draft_model": drafters and drafters.attached,
            }
        )
    for drafters in Drafters.all():
        if drafters.fitted_head or drafters.id not in shown:
            model = drafters.model
            origin = Origin(model=model.name, revision=model.revision, lora=model.lora)
            row = _row(origin, drafters.id, drafters.folder, drafters.size_bytes)
            rows.append(row | {"draft_model": drafters.attached, "kind": "drafter"})
    if size := (prefixes := PrefixFolder()).size_bytes():
        # Its id is what `qspec rm` takes, as in every other row.
        row = _row(Origin(model="(prefix cache)"), "--disk-cache", prefixes.path, size)
        rows.append(row | {"draft_model": None, "kind": "disk_cache"})
    return rows


def _row(origin: Origin, name: str, path: Path, size: int) -> dict[str, Any]:
    modified = datetime.fromtimestamp(path.stat().st_mtime).astimezone()
    return {
        # An entry that does not name its model begins with the last part of that name.
        "model": origin.model or name.rpartition("-")[0],
        "revision": origin.revision,
        "commit": origin.commit,
        "lora": origin.lora,
        "lora_commit": origin.lora_commit,
        "size_bytes": size,
        "modified": modified.isoformat(timespec="seconds"),
        "id": name,
        "path": str(path),
        "in_cache": True,
        "second_plane": False,
        "kind": "model",
    }


def _as_table(listing: list[dict[str, Any]]) -> str:
    rows = [["MODEL", "REVISION", "SIZE", "MODIFIED", "ID", "DRAFTER"]]
    for row in listing:
        size, drafter = size_text(row["size_bytes"]), row["draft_model"] or "-"
        if row["kind"] == "drafter":
            size += " (drafter)"
        elif not row["in_cache"]:
            size += " (hub cache)"
        elif row["second_plane"]:
            size += " (2 planes)"
        name = " + ".join(filter(None, (row["model"], row["lora"])))
        revision = row["revision"] or (row["commit"] or "-")[:7]
        modified = f"{datetime.fromisoformat(row['modified']):%Y-%m-%d %H:%M}"
        is_head = Path(drafter).parent.parent.name == DRAFTERS
        rows.append(
            [name, revision, size, modified, row["id"], "fitted head" if is_head else drafter]
        )
    return table_text(rows)
