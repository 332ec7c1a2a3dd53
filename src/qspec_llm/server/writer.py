"""The base class of each protocol's writer, which turns a job's updates into its answer."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import ClassVar, NamedTuple

from qspec_llm.server.errors import ApiError
from qspec_llm.server.fields import Json
from qspec_llm.server.host import Job, Update
from qspec_llm.server.served import ServedModel
from qspec_llm.server.timings import Phase, Stopwatch


class Counts(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    accepted_drafts: int


class Writer(ABC):
    """Writes one job's answer, by either `chunks` or `gather` and `whole`."""

    STREAM_TYPE: ClassVar[str] = "text/event-stream; charset=utf-8"
    STREAM_END: ClassVar[bytes] = b""

    def __init__(self, model: ServedModel, job: Job, id: str, stream: bool) -> None:
        self.model, self.job, self.id, self.stream = model, job, id, stream
        self.latest: dict[int, Update] = {}
        """This holds the latest update of each choice."""
        self._tokens = 0
        self.stopwatch = Stopwatch()
        self.load_seconds = 0.0
        """The request waited this long for its model to be loaded."""

    def first_chunks(self) -> list[Json]:
        return []

    def keep_alive(self, begun: bool) -> bytes:
        """Returns what breaks a stream's silence. `begun` tells whether any token has come."""
        return b": keep-alive\n\n"

    @abstractmethod
    def chunks(self, updates: list[Update]) -> Iterator[Json]: ...

    @abstractmethod
    def last_chunks(self) -> list[Json]: ...

    @abstractmethod
    def error_chunks(self, error: ApiError) -> list[Json]:
        """These are sent in place of the last chunks."""

    @abstractmethod
    def encode(self, chunks: Iterable[Json]) -> bytes:
        """Returns the chunks as server-sent events."""

    def gather(self, updates: list[Update]) -> None:
        for update in updates:
            if earlier := self.record(update):
                update.follow(earlier)

    @abstractmethod
    def whole(self) -> Json: ...

    def record(self, update: Update) -> Update | None:
        """Returns the update before this one of the same choice."""
        earlier, self.latest[update.index] = self.latest.get(update.index), update
        self._tokens += len(update.delta.token_ids)
        return earlier

    def counts(self) -> Counts:
        latest = list(self.latest.values())
        return Counts(
            sum(map(len, self.job.prompts)),
            sum(update.cached_tokens for update in latest if update.delta.index == 0),
            self._tokens,
            sum(update.accepted for update in latest),
        )

    def phases(self) -> tuple[Phase, Phase]:
        """Returns the prefill of the tokens that were not cached, and the decoding."""
        counts = self.counts()
        computed = counts.prompt_tokens - counts.cached_tokens
        return self.stopwatch.prefill(computed), self.stopwatch.decode()
