"""Writes the envelope, the choices and the usage of chat and text completions."""

import dataclasses
import secrets
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import ClassVar

from pydantic_core import to_json

from qspec_llm.core.results import Piece, TokenLogprobs
from qspec_llm.server.errors import ApiError
from qspec_llm.server.fields import Json
from qspec_llm.server.host import Job, Update
from qspec_llm.server.logprobs import finite
from qspec_llm.server.openai.bodies import GenerationBody, StreamOptions
from qspec_llm.server.served import ServedModel
from qspec_llm.server.writer import Writer

MAX_ECHOED = 1 << 22
"""The most prompt tokens and their alternatives that an answer holds, over all choices."""


class ChoiceWriter(Writer):
    """A whole answer is written as a stream of one output delta for each choice."""

    STREAM_END = b"data: [DONE]\n\n"
    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, model: ServedModel, body: GenerationBody, job: Job) -> None:
        super().__init__(model, job, f"{self.ID_PREFIX}-{secrets.token_hex(12)}", bool(body.stream))
        if body.prompt_logprobs is not None:
            if body.stream:
                raise ApiError(400, "prompt_logprobs cannot be streamed", "prompt_logprobs")
            check_echoed(job, body.prompt_logprobs, "prompt_logprobs")
        self.body, self._options = body, body.stream_options or StreamOptions()
        self._unfinished = job.sequences
        self._head: Json = {
            "id": self.id,
            "object": self.CHUNK_OBJECT if self.stream else self.OBJECT,
            "created": int(time.time()),
            "model": model.name,
        }

    @abstractmethod
    def choice(self, update: Update, first: bool) -> Json:
        """Returns the fields of a choice that depend on the route."""

    def reasoning_tokens(self) -> int:
        return 0

    def record(self, update: Update) -> Update | None:
        self._head["system_fingerprint"] = update.fingerprint
        return super().record(update)

    def chunks(self, updates: list[Update]) -> Iterator[Json]:
        for whole in updates:
            for update in _by_token(whole) if self.body.return_token_sources else [whole]:
                first = self.record(update) is None
                chunk: Json = {**self._head, "choices": [self._choice(update, first)]}
                if self._options.continuous_usage_stats:
                    chunk["usage"] = self._usage()
                elif self._options.include_usage:
                    chunk["usage"] = None
                self._unfinished -= update.delta.finish_reason is not None
                if not (self._unfinished or self._options.include_usage):
                    chunk["timings"] = self._timings()
                yield chunk

    def last_chunks(self) -> list[Json]:
        if not self._options.include_usage:
            return []
        return [{**self._head, "choices": [], "usage": self._usage(), "timings": self._timings()}]

    def error_chunks(self, error: ApiError) -> list[Json]:
        return [error.body()]

    def encode(self, chunks: Iterable[Json]) -> bytes:
        return b"".join(b"data: %b\n\n" % to_json(chunk) for chunk in chunks)

    def whole(self) -> Json:
        choices = [self._choice(self.latest[index], True) for index in sorted(self.latest)]
        return {
            **self._head,
            "choices": choices,
            "usage": self._usage(),
            "timings": self._timings(),
        }

    def scored_prompt(self, update: Update) -> Iterator[Json | None]:
        """Yields vLLM's `prompt_logprobs` one by one, since as objects they are large."""
        for scores in self.prompt_scores(update, self.body.prompt_logprobs or 0):
            if scores is None:
                yield None
                continue
            yield {
                str(token): {
                    "logprob": finite(score.logprob),
                    "rank": score.rank,
                    "decoded_token": self.model.token_text(token),
                }
                for token, score in scores.items()
            }

    def prompt_scores(self, update: Update, most: int) -> Iterator[TokenLogprobs | None]:
        """Keeps the `most` likeliest alternatives, though another field may have asked for more."""
        prompt = self.job.prompts[update.index // self.job.params.n]
        for token, scores in zip(prompt, update.prompt_logprobs or (), strict=True):
            if scores is not None and most != self.job.params.prompt_logprobs:
                likeliest = {t: s for t, s in scores.items() if s.rank and s.rank <= most}
                scores = {token: scores[token]} | likeliest
            yield scores

    def _usage(self) -> Json:
        counts, latest = self.counts(), self.latest.values()
        if self.body.prediction:
            accepted, rejected = (sum(update.predicted[at] for update in latest) for at in (0, 1))
        else:
            accepted = counts.accepted_drafts
            rejected = sum(update.drafted for update in latest) - accepted
        return {
            "prompt_tokens": counts.prompt_tokens,
            "completion_tokens": counts.completion_tokens,
            "total_tokens": counts.prompt_tokens + counts.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": counts.cached_tokens},
            "completion_tokens_details": {
                "reasoning_tokens": self.reasoning_tokens(),
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": rejected,
            },
        }

    def _timings(self) -> Json:
        """These are llama.cpp's fields, which go in a whole answer and in a stream's last chunk."""
        counts = self.counts()
        timings: Json = {"cache_n": counts.cached_tokens}
        for name, phase in zip(("prompt", "predicted"), self.phases(), strict=True):
            timings[f"{name}_n"] = phase.tokens
            timings[f"{name}_ms"] = 1000 * phase.seconds
            timings[f"{name}_per_token_ms"] = phase.milliseconds_per_token
            timings[f"{name}_per_second"] = phase.speed
        return timings | {
            "predicted_n": counts.completion_tokens,
            "draft_n": sum(update.drafted for update in self.latest.values()),
            "draft_n_accepted": counts.accepted_drafts,
        }

    def _choice(self, update: Update, first: bool) -> Json:
        delta = update.delta
        choice = {
            "index": update.index,
            "finish_reason": delta.finish_reason,
            **self.choice(update, first),
        }
        if delta.finish_reason:
            choice["stop_reason"] = update.stop_reason
        if self.body.return_token_ids:
            choice["token_ids"] = delta.token_ids
            if first:
                choice["prompt_token_ids"] = self.job.prompts[update.index // self.job.params.n]
        if self.body.return_token_sources:
            choice["token_sources"] = delta.sources
        return choice


def _by_token(update: Update) -> list[Update]:
    delta, count = update.delta, len(update.delta.token_ids)
    if count < 2:
        return [update]
    deltas = [
        Piece(
            delta.request_id,
            delta.index,
            delta.token_texts[at],
            delta.token_ids[at : at + 1],
            delta.sources[at : at + 1],
            delta.logprobs and delta.logprobs[at : at + 1],
            delta.finish_reason if at == count - 1 else None,
            delta.token_texts[at : at + 1],
        )
        for at in range(count)
    ]
    return [dataclasses.replace(update, delta=single) for single in deltas]


def check_echoed(job: Job, alternatives: int, field: str) -> None:
    echoed = sum(map(len, job.prompts)) * job.params.n * (1 + alternatives)
    if echoed > MAX_ECHOED:
        message = f"{field} would return {echoed} tokens; the limit is {MAX_ECHOED}"
        raise ApiError(400, message, field)
