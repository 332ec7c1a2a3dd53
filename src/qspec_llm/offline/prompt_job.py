"""Answers a file of prompts into a JSON Lines file, and takes up an unfinished one."""

import fcntl
import json
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import xxhash

from qspec_llm.chat.conversation import Conversation
from qspec_llm.chat.turns import Chat
from qspec_llm.core.errors import InputError, QSpecError
from qspec_llm.core.params import SamplingParams
from qspec_llm.core.results import RequestOutput, Stats
from qspec_llm.engine.loop import Engine
from qspec_llm.prompts.prompt_files import PromptRecord
from qspec_llm.text.grammar import Grammars

LINE_START = b'{"index": '
# JSON allows these unescaped, but some readers split lines at them and terminals obey others.
ESCAPES = {c: f"\\u{c:04x}" for c in (*range(127, 160), 0x2028, 0x2029)}


class Answerer(Protocol):
    def check(self, records: Sequence[PromptRecord]) -> None:
        """Finds a prompt that cannot run before any time is spent on the others."""

    def answers(self, records: Sequence[PromptRecord]) -> Iterator[list[RequestOutput]]:
        """Yields the next results in order, or none just to show that it is alive."""

    def stats(self) -> Stats:
        """At least `generated_tokens`, `drafted` and `accepted`."""


class EngineAnswerer:
    def __init__(self, engine: Engine, params: SamplingParams) -> None:
        assert engine.tokenizer is not None
        self._engine, self._params, self._tokenizer = engine, params, engine.tokenizer
        self._chat = Chat(engine.tokenizer)
        self._grammars = Grammars(engine.tokenizer, engine.backend.program.vocab)

    def check(self, records: Sequence[PromptRecord]) -> None:
        for record in records:
            try:
                self._engine.check(*self._request(record))
            except InputError as error:
                raise InputError(f"line {record.line}: {error}") from None

    def answers(self, records: Sequence[PromptRecord]) -> Iterator[list[RequestOutput]]:
        engine, started = self._engine, 0
        pending: deque[RequestOutput] = deque()
        while pending or started < len(records):
            # A few wait their turn, so that a sequence that ends is replaced at once.
            room = engine.options.max_num_seqs + 1 - sum(not r.finished for r in pending)
            for record in records[started : started + room]:
                pending.append(engine.add(*self._request(record)))
                started += 1
            engine.step()
            finished = []
            while pending and pending[0].finished:
                finished.append(pending.popleft())
            yield finished

    def stats(self) -> Stats:
        return self._engine.stats()

    def _request(self, record: PromptRecord) -> tuple[list[int], SamplingParams]:
        if isinstance(record.prompt, str):
            return self._tokenizer.encode(record.prompt), self._params
        turn = self._chat.turn(Conversation(record.prompt))
        return turn.prompt, turn.params(self._params, self._grammars)


class PromptJob:
    """Results keep the order of the prompts, so the output is its own record of progress."""

    def __init__(self, records: Sequence[PromptRecord], settings: Mapping[str, Any]) -> None:
        """`settings` is everything but the prompts that decides the answers."""
        self.records = records
        self.stamp = xxhash.xxh32_hexdigest(json.dumps(settings, sort_keys=True).encode())
        self.done = 0
        self._end = 0
        """Of the last whole line in the output."""

    @contextmanager
    def output(self, path: Path) -> Iterator[BinaryIO]:
        """Opens `path` for this job alone, and counts the results that it already has."""
        existed, regular = path.exists(), path.is_file() or not path.exists()
        try:
            file = path.open("a+b" if regular else "ab", buffering=0)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None
        with file:
            if regular:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise InputError(f"another run is writing {path}") from None
                self._count(path)
            try:
                if regular:
                    file.truncate(self._end)
                yield file
            finally:
                if not existed and not path.stat().st_size:
                    path.unlink()

    def run(self, answerer: Answerer, file: BinaryIO, report: Callable[[], None]) -> None:
        for finished in answerer.answers(self.records[self.done :]):
            for request in finished:
                self._append(file, self._result(request))
            report()

    def _question(self, index: int) -> dict[str, Any]:
        record = self.records[index]
        key = "prompt" if isinstance(record.prompt, str) else "messages"
        label = {} if record.id is None else {"id": record.id}
        return {"index": index, **label, key: record.prompt}

    def _result(self, request: RequestOutput) -> dict[str, Any]:
        (answer,) = request.outputs
        return self._question(self.done) | {
            "text": answer.text,
            "finish_reason": answer.finish_reason,
            **({"error": request.error} if request.error else {}),
            "prompt_tokens": len(request.prompt_token_ids),
            "completion_tokens": len(answer.token_ids),
            "settings": self.stamp,
        }

    def _append(self, file: BinaryIO, result: dict[str, Any]) -> None:
        text = json.dumps(result, ensure_ascii=False).translate(ESCAPES) + "\n"
        rest = line = text.encode(errors="backslashreplace")
        try:
            while rest:
                rest = rest[os.write(file.fileno(), rest) :]
        except BrokenPipeError:
            raise
        except OSError as error:
            if len(rest) < len(line) and file.seekable():
                file.truncate(self._end)
            raise QSpecError(
                f"cannot write {file.name}: {error.strerror}; the same command resumes after the "
                f"{self.done} results that it holds"
            ) from None
        self.done, self._end = self.done + 1, self._end + len(line)

    def _count(self, path: Path) -> None:
        with path.open("rb") as lines:
            for line in lines:
                if not line.endswith(b"\n") and self._was_cut(line):
                    return
                if cause := self._mismatch(line):
                    raise InputError(
                        f"{path}, line {self.done + 1}: {cause}; name another output file, or "
                        "delete this one to start again"
                    )
                self.done, self._end = self.done + 1, self._end + len(line)

    def _was_cut(self, line: bytes) -> bool:
        start = LINE_START + b"%d," % self.done
        return start.startswith(line[: len(start)])

    def _mismatch(self, line: bytes) -> str | None:
        try:
            result = json.loads(line)
            stamp = result["settings"]
        except (ValueError, TypeError, KeyError, RecursionError):
            return "this is not a result of qspec generate"
        if self.done == len(self.records):
            return f"there are more results than the {self.done} prompts"
        if any(result.get(key) != value for key, value in self._question(self.done).items()):
            return f"this answers another prompt than input line {self.records[self.done].line}"
        return None if stamp == self.stamp else "this was made with another model or other options"
