"""What the engine hands back."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, Self

FinishReason = Literal["stop", "length", "abort", "error"]
Source = Literal["verifier", "draft", "lookup"]
"""Where a token was first proposed. The verifier has agreed to every one."""


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int | None = None
    """1 for the likeliest token; None when the token is outside those that were asked for."""
    decoded_token: str | None = None
    """The token's text, in the results of `LLM`."""


TokenLogprobs = dict[int, Logprob]


class Fields(dict[str, Any]):
    """Readable as keys or as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


class ToolCall(Fields):
    """In OpenAI's shape, so that it can go back into a conversation as it is."""

    @classmethod
    def of(cls, id: str, name: str, arguments: str) -> Self:
        """`arguments` is the text of a JSON object."""
        return cls(id=id, type="function", function=Fields(name=name, arguments=arguments))


@dataclass(slots=True)
class Piece:
    """What one round added to one choice of one request."""

    request_id: int
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: FinishReason | None = None
    token_texts: list[str] = field(default_factory=list)
    """The part of `text` that each token let out."""
    content: str = ""
    """With the next two, what it settles of a reply in a conversation."""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    embedding: list[float] | None = None
    """In the one piece of a request for an embedding."""


@dataclass
class CompletionOutput:
    index: int
    text: str = ""
    """Set when the choice ends. Until then the text is in the pieces."""
    token_ids: list[int] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    """The stop string or stop token id that ended it, if one did."""
    drafted: int = 0
    accepted: int = 0
    content: str | None = None
    """With the next two, the parts of `text` when it is a reply in a conversation."""
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    """The tokens of the request's prediction that the answer has, and the rest."""

    @property
    def cumulative_logprob(self) -> float | None:
        """None unless log-probabilities were asked for."""
        if self.logprobs is None:
            return None
        pairs = zip(self.token_ids, self.logprobs, strict=True)
        return math.fsum(entries[token].logprob for token, entries in pairs)


@dataclass
class RequestOutput:
    request_id: int
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt: str | None = None
    prompt_logprobs: list[TokenLogprobs | None] | None = None
    num_cached_tokens: int = 0
    error: str | None = None
    """Why a choice has the finish reason "error"."""
    embedding: list[float] | None = field(default=None, repr=False)

    @property
    def finished(self) -> bool:
        return all(output.finish_reason for output in self.outputs)


@dataclass
class EmbeddingOutput:
    embedding: list[float]


@dataclass
class EmbeddingRequestOutput:
    request_id: int
    prompt_token_ids: list[int]
    outputs: EmbeddingOutput
    num_cached_tokens: int = 0
    finished: bool = True


class Stats(dict[str, int]):
    """Running totals, readable as keys or as attributes."""

    def __getattr__(self, name: str) -> int:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None
