"""What the answers of chat and completions share: the envelope, the usage, and streaming."""

import dataclasses
import math
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from qspec_llm.core.results import Piece
from qspec_llm.server.bodies import GenerationBody, StreamOptions
from qspec_llm.server.host import Job, Update
from qspec_llm.server.served import ServedModel

Json = dict[str, Any]
LEAST_LOGPROB = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON cannot hold."""


class Writer(ABC):
    """Writes one job's answer. A whole answer is written as a stream of one piece a choice."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, model: ServedModel, body: GenerationBody, job: Job) -> None:
        self.model, self.job, self.stream = model, job, bool(body.stream)
        self.id = f"{self.ID_PREFIX}-{secrets.token_hex(12)}"
        self._body, self._options = body, body.stream_options or StreamOptions()
        self._head = {
            "id": self.id,
            "object": self.CHUNK_OBJECT if self.stream else self.OBJECT,
            "created": int(time.time()),
            "model": model.name,
        }
        self._latest: dict[int, Update] = {}
        self._tokens = 0

    @abstractmethod
    def choice(self, update: Update, first: bool) -> Json:
        """The fields of a choice that depend on the route."""

    def chunks(self, updates: list[Update]) -> Iterator[Json]:
        for whole in updates:
            for update in _by_token(whole) if self._body.return_token_sources else [whole]:
                first = self._record(update) is None
                chunk: Json = {**self._head, "choices": [self._choice(update, first)]}
                if self._options.continuous_usage_stats:
                    chunk["usage"] = self.usage()
                elif self._options.include_usage:
                    chunk["usage"] = None
                yield chunk

    def last_chunks(self) -> list[Json]:
        if not self._options.include_usage:
            return []
        return [{**self._head, "choices": [], "usage": self.usage()}]

    def gather(self, updates: list[Update]) -> None:
        for update in updates:
            if earlier := self._record(update):
                update.follow(earlier)

    def whole(self) -> Json:
        choices = [self._choice(self._latest[index], True) for index in sorted(self._latest)]
        return {**self._head, "choices": choices, "usage": self.usage()}

    def usage(self) -> Json:
        latest, tokens = list(self._latest.values()), self._tokens
        prompt, accepted = sum(map(len, self.job.prompts)), sum(u.accepted for u in latest)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": tokens,
            "total_tokens": prompt + tokens,
            "prompt_tokens_details": {
                "cached_tokens": sum(u.cached_tokens for u in latest if u.piece.index == 0)
            },
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": sum(u.drafted for u in latest) - accepted,
            },
        }

    def _record(self, update: Update) -> Update | None:
        """Returns the update before this one of the same choice."""
        earlier, self._latest[update.index] = self._latest.get(update.index), update
        self._tokens += len(update.piece.token_ids)
        return earlier

    def _choice(self, update: Update, first: bool) -> Json:
        piece = update.piece
        choice = {
            "index": update.index,
            "finish_reason": piece.finish_reason,
            **self.choice(update, first),
        }
        if piece.finish_reason:
            choice["stop_reason"] = update.stop_reason
        if self._body.return_token_ids:
            choice["token_ids"] = piece.token_ids
            if first:
                choice["prompt_token_ids"] = self.job.prompts[update.index // self.job.params.n]
        if self._body.return_token_sources:
            choice["token_sources"] = piece.sources
        return choice


def finite(logprob: float) -> float:
    return max(logprob, LEAST_LOGPROB) if math.isfinite(logprob) else LEAST_LOGPROB


def _by_token(update: Update) -> list[Update]:
    piece, count = update.piece, len(update.piece.token_ids)
    if count < 2:
        return [update]
    pieces = [
        Piece(
            piece.request_id,
            piece.index,
            piece.token_texts[at],
            piece.token_ids[at : at + 1],
            piece.sources[at : at + 1],
            piece.logprobs and piece.logprobs[at : at + 1],
            piece.finish_reason if at == count - 1 else None,
        )
        for at in range(count)
    ]
    return [dataclasses.replace(update, piece=single) for single in pieces]
