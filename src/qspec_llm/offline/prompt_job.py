"""Answers a file of prompts into a JSON Lines file, and takes up an unfinished one."""

import json
import logging
import os
import stat
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import xxhash
from filelock import lock_descriptor

from qspec_llm.chat.conversation import Conversation
from qspec_llm.chat.turns import Chat, Turn
from qspec_llm.core.errors import InputError, QSpecError
from qspec_llm.core.params import SamplingParams
from qspec_llm.core.results import RequestOutput, Stats
from qspec_llm.engine.loop import Engine
from qspec_llm.prompts.prompt_files import PromptRecord
from qspec_llm.text.grammar import Grammars

log = logging.getLogger(__name__)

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
                self._engine.check(*self._request(record)[:2])
            except InputError as error:
                raise InputError(f"line {record.line}: {error}") from None

    def answers(self, records: Sequence[PromptRecord]) -> Iterator[list[RequestOutput]]:
        engine, started = self._engine, 0
        pending: deque[tuple[RequestOutput, Turn | None]] = deque()
        while pending or started < len(records):
            # A few wait their turn, so that a sequence that ends is replaced at once.
            room = engine.options.max_num_seqs + 1 - sum(not r.finished for r, _ in pending)
            for record in records[started : started + room]:
                prompt, params, turn = self._request(record)
                pending.append((engine.add(prompt, params), turn))
                started += 1
            engine.step()
            finished = []
            while pending and pending[0][0].finished:
                request, turn = pending.popleft()
                if turn is not None:
                    (output,) = request.outputs
                    parts = turn.reader().push(output.text, last=True)
                    output.content, output.tool_calls = parts.whole_content, parts.calls
                    output.reasoning = parts.reasoning or None
                finished.append(request)
            yield finished

    def stats(self) -> Stats:
        return self._engine.stats()

    def _request(self, record: PromptRecord) -> tuple[list[int], SamplingParams, Turn | None]:
        if isinstance(record.prompt, str):
            return self._tokenizer.encode(record.prompt), self._params, None
        turn = self._chat.turn(Conversation(record.prompt))
        return turn.prompt, turn.params(self._params, self._grammars), turn


class PromptJob:
    """Results keep the order of the prompts, so the output is its own record of progress."""

    def __init__(
        self,
        records: Sequence[PromptRecord],
        settings: Mapping[str, Any],
        kernels: str | None = None,
        model_files: str | None = None,
    ) -> None:
        """`settings` is everything that the user chose and that decides the answers.

        `model_files` is a hash of a local model's contents.
        """
        self.records = records
        self.stamp = xxhash.xxh32_hexdigest(json.dumps(settings, sort_keys=True).encode())
        facts = {"kernels": kernels, "model_files": model_files}
        self._made_with = {name: value for name, value in facts.items() if value is not None}
        self.done = 0
        self._resumable = False

    @contextmanager
    def output(self, path: Path) -> Iterator[BinaryIO]:
        """Opens `path` for this job alone, and counts the results that it already has."""
        existed = path.exists()
        self._resumable = path.is_file() or not existed
        try:
            file = path.open("ab", buffering=0)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None
        with file:
            if self._resumable:
                if not lock_descriptor(file.fileno(), blocking=False):
                    raise InputError(f"another run is writing {path}")
                self._take_up(path, file)
            try:
                yield file
            finally:
                if not existed:
                    _remove_if_empty(path, file)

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
        parts = {name: getattr(answer, name) for name in ("content", "reasoning", "tool_calls")}
        return self._question(self.done) | {
            "text": answer.text,
            **{name: part for name, part in parts.items() if part not in (None, [])},
            "finish_reason": answer.finish_reason,
            **({"error": request.error} if request.error else {}),
            "prompt_tokens": len(request.prompt_token_ids),
            "completion_tokens": len(answer.token_ids),
            "settings": self.stamp,
            **self._made_with,
        }

    def _append(self, file: BinaryIO, result: dict[str, Any]) -> None:
        line, written = _encoded(result) + b"\n", 0
        try:
            while written < len(line):
                written += os.write(file.fileno(), line[written:])
        except BrokenPipeError:
            raise
        except OSError as error:
            _take_back(file.fileno(), written)
            if self._resumable:
                state = f"the same command resumes after the {self.done} results that it holds"
            else:
                state = f"{self.done} results were written, and only a job with --output resumes"
            raise QSpecError(f"cannot write {file.name}: {error.strerror}; {state}") from None
        self.done += 1

    def _take_up(self, path: Path, file: BinaryIO) -> None:
        """Nothing is changed until the whole file has proved to be this job's."""
        line, last, end = b"\n", None, 0
        with path.open("rb") as lines:
            for line in lines:
                result = _decoded(line)
                if result is None and self._was_cut(line):
                    file.truncate(end)
                    break
                if cause := self._mismatch(result):
                    raise InputError(
                        f"{path}, line {self.done + 1}: {cause}; name another output file, or "
                        "delete this one to start again"
                    )
                self.done, last, end = self.done + 1, result, end + len(line)
            else:
                if not line.endswith(b"\n"):  # Some editors drop the last newline.
                    file.write(b"\n")
        if last is not None and self.done < len(self.records):
            self._follow(path, last)

    def _follow(self, path: Path, last: Mapping[str, Any]) -> None:
        # All lines of a file have the same keys, and QSpec 0.1.0 wrote neither of these.
        self._made_with = {name: value for name, value in self._made_with.items() if name in last}
        if "kernels" in self._made_with and last["kernels"] != self._made_with["kernels"]:
            log.warning(
                "%s was begun with the %s kernels and goes on with %s. They round differently, "
                "so the rest may differ from an unbroken run.",
                path,
                last["kernels"],
                self._made_with["kernels"],
            )

    def _was_cut(self, line: bytes) -> bool:
        """Whether `line` is the start of this job's next result, and so safe to drop."""
        if line.endswith(b"\n") or self.done == len(self.records):
            return False
        start = _encoded(self._question(self.done) | {"text": ""}).removesuffix(b'"}')
        return start.startswith(line[: len(start)])

    def _mismatch(self, result: Mapping[str, Any] | None) -> str | None:
        if result is None or "settings" not in result:
            return "this is not a result of qspec generate"
        if self.done == len(self.records):
            return f"there are more results than the {self.done} prompts"
        if any(result.get(key) != value for key, value in self._question(self.done).items()):
            return f"this answers another prompt than input line {self.records[self.done].line}"
        if result["settings"] != self.stamp:
            return "this was made with another model or other options"
        if result.get("model_files") not in (None, self._made_with.get("model_files")):
            return "the model's files have changed since this was made"
        return None


def _encoded(result: Mapping[str, Any]) -> bytes:
    text = json.dumps(result, ensure_ascii=False).translate(ESCAPES)
    return text.encode(errors="backslashreplace")


def _decoded(line: bytes) -> dict[str, Any] | None:
    try:
        result = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return result if isinstance(result, dict) else None


def _take_back(descriptor: int, written: int) -> None:
    """Cuts off half a line, if it is the end of a file. What came before may not be ours."""
    with suppress(OSError):
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode) and os.lseek(descriptor, 0, os.SEEK_CUR) == status.st_size:
            os.ftruncate(descriptor, os.lseek(descriptor, -written, os.SEEK_CUR))


def _remove_if_empty(path: Path, file: BinaryIO) -> None:
    """Removes the file that was opened: not a link to it, nor one that has taken its name."""
    with suppress(OSError):
        status = os.fstat(file.fileno())
        if not status.st_size and os.path.samestat(status, path.stat()):
            path.resolve().unlink()
