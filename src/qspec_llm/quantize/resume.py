"""Keeps a GPTQ run's progress in a folder, so that the same command can take it up again."""

import shutil
import time
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from qspec_llm.checkpoint.native.staging import RESUME_SUFFIX, failure_to_write, sync
from qspec_llm.core.errors import InputError
from qspec_llm.core.matrix import Floats, Matrix, Run

LOCK, TEXT, STREAMS, SCRATCH = "lock", "text.npz", "streams.npz", "scratch"
SAVING_SHARE = 0.03
"""The streams are large, so saving them may take only this share of the time."""

Arrays = dict[str, NDArray[Any]]


class ResumeFolder:
    """Each file is written whole or not at all, and a ZIP's checksums show later damage."""

    def __init__(self, path: Path, identity: str) -> None:
        self.path, self._identity = path, identity
        self.scratch = path / SCRATCH
        """Emptied at the start and the end of every run."""
        self._next_save = 0.0

    def windows(self) -> list[list[int]] | None:
        if not (self.path / TEXT).exists():
            return None
        saved = self._load(TEXT)
        if str(saved["identity"]) != self._identity:
            raise self._unusable(
                "was made with another model, text or options, or by another release"
            )
        return [w.tolist() for w in np.split(saved["tokens"], np.cumsum(saved["lengths"])[:-1])]

    def save_windows(self, windows: list[list[int]]) -> None:
        tokens, lengths = np.concatenate(windows), list(map(len, windows))
        self._save(TEXT, {"identity": self._identity, "tokens": tokens, "lengths": lengths})

    def streams(self) -> tuple[int, Floats] | None:
        """How many stages are done, and both residual streams after them."""
        if not (self.path / STREAMS).exists():
            return None
        saved = self._load(STREAMS)
        return int(saved["done"]), saved["hidden"]

    def save_streams(self, done: int, hidden: Floats) -> None:
        if (start := time.monotonic()) >= self._next_save:
            self._save(STREAMS, {"done": done, "hidden": hidden})
            self._next_save = start + (time.monotonic() - start) / SAVING_SHARE

    def check_stage(self, index: int, checksum: str) -> None:
        if str(self._load(_stage(index))["source"]) != checksum:
            raise self._unusable("was made from other weights")

    def matrix(self, index: int) -> Matrix:
        saved = self._load(_stage(index))
        runs = [
            Run(int(bits), saved[f"codes{i}"], saved[f"scales{i}"], saved.get(f"offsets{i}"))
            for i, bits in enumerate(saved["bits"])
        ]
        return Matrix(tuple(runs), saved.get("order"), saved["balance"], int(saved["hadamard"]))

    def save_matrix(self, index: int, matrix: Matrix, checksum: str) -> None:
        arrays: dict[str, Any] = {
            "source": checksum,
            "bits": [run.bits for run in matrix.runs],
            "balance": matrix.input_scale,
            "hadamard": matrix.hadamard,
        }
        if matrix.permutation is not None:
            arrays["order"] = matrix.permutation
        for i, run in enumerate(matrix.runs):
            arrays |= {f"{name}{i}": array for name, array in run.stored_arrays().items()}
        self._save(_stage(index), arrays)

    def _save(self, name: str, arrays: Mapping[str, Any]) -> None:
        temporary = self.scratch / name
        np.savez(temporary, **arrays)
        sync(temporary)
        temporary.replace(self.path / name)
        sync(self.path)

    def _load(self, name: str) -> Arrays:
        try:
            with (self.path / name).open("rb") as file:
                return dict(np.load(file, allow_pickle=False))
        except (OSError, EOFError, ValueError, NotImplementedError, zipfile.BadZipFile):
            raise self._unusable(f"has a damaged or missing {name}") from None

    def _unusable(self, cause: str) -> InputError:
        return InputError(f"{self.path} {cause}; delete it to start again")


def _stage(index: int) -> str:
    return f"stage-{index:04}.npz"


@contextmanager
def resume_folder(destination: Path, identity: str) -> Iterator[ResumeFolder]:
    """The folder is removed on success, and on failure if it holds no progress.

    It lies beside a new `destination`, and inside one that exists, whose parent may be read-only.
    """
    destination = destination.resolve()
    path = destination.with_name(destination.name + RESUME_SUFFIX)
    if destination.is_dir() and not path.exists():
        path = destination / RESUME_SUFFIX
    with failure_to_write(path):
        path.mkdir(0o700, parents=True, exist_ok=True)
        for entry in path.iterdir():
            if not _is_ours(entry):
                raise InputError(f"{path} holds {entry.name}, which QSpec did not write; move it")
        try:
            held = FileLock(path / LOCK).acquire(blocking=False)
        except Timeout:
            raise InputError(f"another run is using {path}") from None
        with held:
            folder, finished = ResumeFolder(path, identity), False
            try:
                shutil.rmtree(folder.scratch, ignore_errors=True)
                folder.scratch.mkdir()
                yield folder
                finished = True
            finally:
                shutil.rmtree(folder.scratch, ignore_errors=True)
                if finished or not any(path.glob("*.npz")):
                    _remove(path)


def _is_ours(entry: Path) -> bool:
    return entry.name in (LOCK, TEXT, STREAMS, SCRATCH) or entry.match("stage-*.npz")


def _remove(path: Path) -> None:
    """Leaves the folder if someone has put a file of their own in it meanwhile."""
    with suppress(OSError):
        for entry in filter(_is_ours, list(path.iterdir())):
            entry.unlink()
        path.rmdir()
