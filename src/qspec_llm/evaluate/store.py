"""Scored samples in a JSON Lines file, so that a run can be read afterwards and resumed."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TextIO

from filelock import FileLock, Timeout

from qspec_llm.core.errors import InputError


@dataclass(frozen=True)
class Sample:
    index: int
    key: str
    """A hash of all that decides it. A sample with another key is from another run."""
    score: Any
    responses: list[Any]
    token_ids: list[int] | None = None
    drafted: int = 0
    accepted: int = 0


class SampleFile:
    """Only ever appended to: the samples of other runs stay in it."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self.samples: dict[str, Sample] = {}
        file.seek(0)
        line = "\n"
        for line in file:
            try:
                sample = Sample(**json.loads(line))
                self.samples[sample.key] = sample
            except (ValueError, TypeError):
                continue  # Cut short by a crash, so it is computed again.
        if not line.endswith("\n"):
            file.write("\n")

    def add(self, sample: Sample) -> None:
        self.samples[sample.key] = sample
        print(json.dumps(asdict(sample)), file=self._file, flush=True)


@contextmanager
def open_samples(path: Path) -> Iterator[SampleFile]:
    try:
        with (
            FileLock(path.with_suffix(".lock"), timeout=0),
            path.open("a+", encoding="utf-8", errors="replace") as file,
        ):
            yield SampleFile(file)
    except Timeout:
        raise InputError(f"another run is writing {path}") from None
