"""What the routes need from whatever runs the model. All that crosses can be pickled."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Protocol

from qspec_llm.params import SamplingParams
from qspec_llm.results import Piece, TokenLogprobs


@dataclass(frozen=True)
class Job:
    prompts: list[list[int]]
    params: SamplingParams

    @property
    def sequences(self) -> int:
        return len(self.prompts) * self.params.n


@dataclass(slots=True)
class Update:
    """A piece, with the totals of its choice so far."""

    index: int
    """Counts the choices of one prompt after those of another."""
    piece: Piece
    drafted: int
    accepted: int
    stop_reason: int | str | None
    cached_tokens: int
    prompt_logprobs: list[TokenLogprobs | None] | None
    """Only with a choice's first piece."""


class Host(Protocol):
    def generate(self, job: Job) -> AsyncGenerator[list[Update], None]:
        """Yields an empty list once the job is accepted, then all that is new at each call.

        Raises ApiError or QSpecError. Closing the generator cancels the work.
        """

    async def check_health(self) -> None:
        """Raises ApiError if no job can be run."""

    async def metrics(self) -> bytes:
        """In Prometheus' text format."""
