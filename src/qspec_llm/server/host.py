"""What the routes need from whatever runs the model. All that crosses can be pickled."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from qspec_llm.core.params import SamplingParams
from qspec_llm.core.results import Piece, TokenLogprobs

SHUTTING_DOWN = "the server is shutting down"


@dataclass(frozen=True)
class Job:
    """The prompts of one HTTP request."""

    prompts: list[list[int]]
    params: SamplingParams
    seeds: Sequence[int] = ()
    """A seed for each prompt, in place of that of `params`."""
    moved: bool = False
    """Its request was accepted before, here or elsewhere, so a full queue does not refuse it."""
    begun: Mapping[int, list[int]] = field(default_factory=dict)
    """The tokens that another replica made, by `Update.index`. They are not sent again."""
    ended: frozenset[int] = frozenset()
    """The choices that another replica finished."""
    cache_salt: str | None = None
    """Its prompts share cached prefixes only with those of the same salt."""
    on_finish: Callable[[], object] | None = None
    """This hears that the engine is done with it, however slow its reader. No replica gets one."""

    @property
    def sequences(self) -> int:
        """The number of choices that are left to run."""
        return len(self.prompts) * self.params.n - len(self.ended)


@dataclass(slots=True)
class Update:
    """An output delta, with the totals of its choice so far."""

    index: int
    """Counts the choices of one prompt after those of another."""
    delta: Piece
    drafted: int
    accepted: int
    stop_reason: int | str | None
    cached_tokens: int
    prompt_logprobs: list[TokenLogprobs | None] | None
    """Only a choice's first update has them."""
    predicted: tuple[int, int] = (0, 0)
    """The tokens of a prediction that were used, and those that were not."""
    fingerprint: str | None = None
    """This is the fingerprint of the engine that made it, which in a cluster only that knows."""

    def follow(self, earlier: "Update") -> None:
        """Takes in the update before this one of the same choice, which is then spent."""
        delta, more = earlier.delta, self.delta
        delta.text += more.text
        delta.token_ids += more.token_ids
        delta.token_texts += more.token_texts
        if delta.token_texts and not more.token_texts:
            delta.token_texts[-1] += more.text
        delta.sources += more.sources
        if delta.logprobs is not None:
            delta.logprobs += more.logprobs or ()
        delta.finish_reason = more.finish_reason
        self.delta, self.prompt_logprobs = delta, earlier.prompt_logprobs


class Host(Protocol):
    def generate(self, job: Job) -> AsyncGenerator[list[Update], None]:
        """Yields an empty list once the job is accepted, then all that is new at each call.

        Raises ApiError or QSpecError. Closing the generator cancels the work.
        """

    async def check_health(self) -> None:
        """Raises ApiError if no job can be run."""

    async def metrics(self) -> bytes:
        """Returns the metrics in Prometheus' text format."""

    def refuse_all(self) -> None:
        """Fails every job, now and from now on."""

    def close(self) -> None: ...
