"""Scored samples in a JSON Lines file, so that a run can be read afterwards and resumed."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TextIO

import xxhash
from filelock import lock_descriptor

from qspec_llm.core.errors import InputError


@dataclass(frozen=True)
class Sample:
    index: int
    key: str
    """This hashes the settings and the input. A sample with another key is from another run."""
    score: Any
    responses: list[Any]
    token_ids: list[int] | None = None
    drafted: int = 0
    accepted: int = 0
    settings: dict[str, Any] | None = None

    @property
    def arithmetic(self) -> object:
        """The key leaves this version out, since a score outlasts a change in its last bits."""
        return (self.settings or {}).get("arithmetic")


def sample_key(settings: dict[str, Any], input: object) -> str:
    return xxhash.xxh64_hexdigest(json.dumps([settings, input], sort_keys=True).encode())


class SampleFile:
    """The file is only ever appended to, so the samples of other runs stay in it."""

    def __init__(self, file: TextIO) -> None:
        self._file, self.samples, self.records = file, dict[str, Sample](), list[Any]()
        file.seek(0)
        line = "\n"
        for line in file:
            with suppress(ValueError, TypeError):  # A line that a crash cut is computed again.
                self.records.append(record := json.loads(line))
                sample = Sample(**record)
                self.samples[sample.key] = sample
        if not line.endswith("\n"):
            file.write("\n")

    def add(self, sample: Sample) -> None:
        self.samples[sample.key] = sample
        print(json.dumps(asdict(sample)), file=self._file, flush=True)


@contextmanager
def open_samples(path: Path) -> Iterator[SampleFile]:
    with path.open("a+", encoding="utf-8", errors="replace") as file:
        if not lock_descriptor(file.fileno(), blocking=False):
            raise InputError(f"another run is writing {path}")
        yield SampleFile(file)
