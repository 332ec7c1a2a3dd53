"""Embeddings. Each is a request of the engine that prefills and generates nothing."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from qspec_llm.chat.turns import Chat
from qspec_llm.core import arithmetic, checks
from qspec_llm.core.errors import InputError, QSpecError
from qspec_llm.core.matrix import Floats
from qspec_llm.core.params import SamplingParams
from qspec_llm.core.pooling import Pooling
from qspec_llm.core.rows import Segment
from qspec_llm.engine.sequence import Sequence
from qspec_llm.text.tokenizer import PromptTooLong, Tokenizer

LEAST_NORM = 1e-12
"""A vector of zeros stays one."""


@dataclass(kw_only=True)
class EmbeddingParams(SamplingParams):
    pooling: Pooling
    dimensions: int | None = None
    skipped: int = 0
    """This many leading rows are not pooled."""
    max_tokens: int | None = 0

    @property
    def needs_no_tokens(self) -> bool:
        return True


class Embedder:
    """Turns a text into what `Engine.add` takes. It holds no engine, and suits any thread.

    Keep it, since a chat template takes time to start.
    """

    def __init__(self, pooling: Pooling, tokenizer: Tokenizer) -> None:
        self._pooling, self._tokenizer = pooling, tokenizer
        self._chat = None if pooling.template_variables is None else Chat(tokenizer)

    def encode(self, text: str | Iterable[int], prompt_name: str | None = None) -> list[int]:
        """Token ids are taken as they are."""
        most = self._pooling.max_tokens
        if isinstance(text, str):
            ids = self._encode(self._instruction(prompt_name), text) if text else []
        elif prompt_name is not None:
            raise InputError("prompt_name needs text, not token ids")
        else:
            ids = list(text)
        if not ids:
            raise InputError("the text to embed is empty")
        if most is not None and len(ids) > most:
            raise PromptTooLong(f"the text has {len(ids)} tokens, and the model embeds {most}")
        return ids

    def params(
        self, dimensions: int | None = None, prompt_name: str | None = None
    ) -> EmbeddingParams:
        pooling, skipped = self._pooling, 0
        if dimensions is not None:
            dimensions = checks.integer("dimensions", dimensions, 1, pooling.width)
        instruction = self._instruction(prompt_name)
        if instruction and not pooling.include_prompt and self._chat is None:
            ids = self._encode(instruction, "")
            # A token that closes every text is no part of the instruction.
            skipped = len(ids) - (0 if self._tokenizer.decode(ids[-1:]) else 1)
        kept = dimensions or pooling.dimensions
        return EmbeddingParams(pooling=pooling, dimensions=kept, skipped=skipped)

    def close(self) -> None:
        if self._chat is not None:
            self._chat.close()

    def _instruction(self, name: str | None) -> str:
        prompts = self._pooling.prompts
        if name is None and (name := self._pooling.default_prompt_name) is None:
            return ""
        if not prompts:
            raise InputError(f"prompt_name is {name!r:.80}, but this model has no named prompts")
        return prompts[checks.one_of("prompt_name", name, prompts)]

    def _encode(self, instruction: str, text: str) -> list[int]:
        if self._pooling.lowercase:
            instruction, text = instruction.lower(), text.lower()
        if self._chat is None:
            return self._tokenizer.encode_prompt(instruction + text)
        said = (("system", instruction), ("user", text))
        messages = [{"role": role, "content": content} for role, content in said if content]
        variables = dict(self._pooling.template_variables or {})
        opening = bool(variables.pop("add_generation_prompt", False))
        return self._chat.encode(messages, add_generation_prompt=opening, variables=variables)


class Pooler:
    """Takes a text's rows one by one and in order, so that chunks change no bit."""

    def __init__(self, params: EmbeddingParams, length: int) -> None:
        self._params, self._mode = params, params.pooling.mode
        first = length - 1 if self._mode == "lasttoken" else min(params.skipped, length - 1)
        self.rows = range(first, first + 1 if self._mode == "cls" else length)
        """These positions are pooled."""
        self._total = np.full(params.pooling.width, -math.inf if self._mode == "max" else 0.0)
        self._weight = 0

    def add(self, position: int, row: Floats) -> None:
        if self._mode == "max":
            np.maximum(self._total, row, out=self._total)
            return
        weight = position + 1 if self._mode == "weightedmean" else 1
        self._total += row.astype(np.float64) * weight
        self._weight += weight

    def vector(self) -> list[float]:
        weight = max(self._weight, 1)
        divisor = math.sqrt(weight) if self._mode == "mean_sqrt_len_tokens" else weight
        vector = self._total[: self._params.dimensions] / divisor
        if not np.isfinite(vector).all():
            raise QSpecError("the embedding holds values that are not finite")
        if self._params.pooling.normalize:
            vector /= max(arithmetic.length(vector.tolist()), LEAST_NORM)
        values: list[float] = vector.astype(np.float32).tolist()
        return values


@dataclass(eq=False, slots=True, kw_only=True)
class PooledSequence(Sequence):
    """`unscored` is its first row that is still needed, which no cached page can give."""

    pooler: Pooler

    def __post_init__(self) -> None:
        self.unscored = self.pooler.rows.start

    def segment(self, count: int, drafts: list[int], skip: int = 0) -> Segment:
        segment = Sequence.segment(self, count, drafts, skip)
        segment.targets, segment.outputs = (), 0
        segment.output_hidden_states = (
            self.unscored is not None and self.num_computed_tokens + count > self.unscored
        )
        return segment

    def take_hidden_states(self, start: int, rows: Floats) -> None:
        """Rows may come that are not needed: for a draft head, or again after a preemption."""
        end, wanted = start + len(rows), self.pooler.rows
        if self.unscored is None or end <= self.unscored:
            return
        for position in range(self.unscored, min(end, wanted.stop)):
            self.pooler.add(position, rows[position - start])
        self.unscored = end if end < wanted.stop else None
