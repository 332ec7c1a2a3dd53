"""What a study has measured so far. It is kept in the study's folder, so that a run can resume."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from qspec_llm.checkpoint.files import replace_text
from qspec_llm.core.errors import InputError

STATE, LOCK = "state.json", "state.lock"
FORMAT = 1
SET_BY_THE_STUDY = ("draft", "precision", "spec_tokens", "enable_prefix_caching", "disk_cache_gb")
"""The experiments vary these options of the engine, so they are no part of the settings."""


@dataclass
class Measured:
    """Holds one experiment's results over its first `size` units, such as samples or batches."""

    size: int = 0
    seconds: float = 0.0
    unit_seconds: float = 0.0
    """One unit took this long in the latest step."""
    records: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class StudyState:
    folder: Path
    settings: dict[str, Any]
    experiments: dict[str, Measured]

    def agree(self, settings: dict[str, Any]) -> None:
        """Adds the settings, and refuses any that would mix two studies in one report."""
        for name, value in settings.items():
            if (saved := self.settings.setdefault(name, value)) != value:
                raise InputError(
                    f"{self.folder} holds a study whose {name} is {saved}, not {value}; "
                    "run it as it was begun, or name another folder"
                )
        self.save()

    def save(self) -> None:
        experiments = {name: asdict(each) for name, each in self.experiments.items()}
        saved = {"format": FORMAT, "settings": self.settings, "experiments": experiments}
        replace_text(self.folder / STATE, json.dumps(saved, indent=1) + "\n")


@contextmanager
def open_state(folder: Path) -> Iterator[StudyState]:
    """The folder must be new, empty or a study's, so that no file of the user's is replaced."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / STATE).exists() and any(path.name != LOCK for path in folder.iterdir()):
        raise InputError(f"{folder} holds other files; name a new folder, or an earlier study's")
    try:
        lock = FileLock(folder / LOCK).acquire(blocking=False)
    except Timeout:
        raise InputError(f"another study is running in {folder}") from None
    with lock:
        yield _read(folder) if (folder / STATE).exists() else StudyState(folder, {}, {})


def _read(folder: Path) -> StudyState:
    try:
        saved = json.loads((folder / STATE).read_text(encoding="utf-8"))
        if saved["format"] != FORMAT:
            raise InputError(
                f"{folder} holds a study of format {saved['format']}, and this QSpec reads format "
                f"{FORMAT}; upgrade it, or name another folder"
            )
        experiments = {name: Measured(**each) for name, each in saved["experiments"].items()}
        return StudyState(folder, dict(saved["settings"]), experiments)
    except (json.JSONDecodeError, UnicodeError, LookupError, TypeError, AttributeError):
        raise InputError(f"{folder / STATE} is not a study's; name another folder") from None
