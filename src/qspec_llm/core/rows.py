"""The rows of one pass, and what comes back from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

PAGE_TOKENS = 16
SCORED_ROWS = 8
"""This many of a segment's last rows count towards its page scores."""
MASK_BITS = 32
"""A word of a mask covers this many tokens."""
NO_ID_LIMIT = 2**31 - 1
UNCOMMITTED_ROWS = 16
"""A pass may run this far beyond the positions that a recurrent state has taken in for good."""
FREED = -1
"""This takes the place of a page that a window has left behind."""
NO_HINT = -1
PRECEDING_TOKENS = 7
"""An n-gram embedding looks at most this far back."""
SHORTLIST_BLOCK = 32
"""A shortlist names this many token ids together."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True, slots=True)
class Sampling:
    """Tells how a back end turns one sequence's logits into tokens. The default is greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    stream: int = 0
    """These 64 bits of the seed and choice key the noise, with the position and token id."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    prompt_length: int = 0
    logit_bias: tuple[tuple[int, float], ...] = ()
    banned: tuple[int, ...] = ()
    banned_until: int = 0
    """The banned tokens may be chosen from this position on."""
    id_limit: int = NO_ID_LIMIT
    """No id from this one on is chosen. Embeddings are often padded past the last token."""

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


GREEDY = Sampling()


class PageTable(Protocol):
    """Is an array of [caches, KV heads, n], or what a back end hands out in its place."""

    @property
    def shape(self) -> tuple[int, ...]: ...


@dataclass(slots=True)
class Segment:
    """A segment is the consecutive tokens that one sequence has in a pass."""

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]
    outputs: int = 1
    """This many of the last rows get logits."""
    sampling: Sampling = GREEDY
    history: Sequence[int] = ()
    """With penalties, this holds every token up to the segment's end."""
    logprobs: int = -1
    """This many alternatives come with a chosen token. -1 asks for no log-probabilities."""
    targets: Sequence[int] = ()
    """The first output rows score these tokens and choose none."""
    prompt_logprobs: int = -1
    """This is the same as `logprobs`, for the rows that have targets."""
    masks: NDArray[np.int32] | None = None
    """In [choosing rows, ceil(vocab / 32)], a set bit allows a token."""
    blocks: PageTable | None = None
    """Before `tail`, attention reads only these pages, which ascend."""
    tail: int = 0
    """Attention reads every page from this one on. Pages count from the sequence's start."""
    scores: PageTable | None = None
    """The pass fills this with the attention that each page got."""
    window_pages: Sequence[int] = ()
    """These serve the caches that have a window, which by default use `pages` too."""
    state: int = 0
    """The recurrent layers' state is in this slot, which no other segment of the pass has."""
    committed: int = -1
    """The state takes in the positions before this one for good; by default, all.

    It keeps the inputs of later rows, so that the next pass may start at any of them.
    """
    restore: int = -1
    """This slot holds the state at `start`, and is copied first."""
    saves: Sequence[tuple[int, int]] = ()
    """At each position, ascending from `start` to `committed`, the state is copied to a slot."""
    output_hidden_states: bool = False
    """Asks for the hidden state of every row, after the final norm."""
    input_hidden_states: NDArray[np.float32] | None = None
    """A draft head reads these, as [rows, width]."""
    hints: Sequence[int] = ()
    """A draft head gets the n-gram proposal for the token after each row, or NO_HINT."""
    shortlist: NDArray[np.int32] | None = None
    """Only these blocks of ids need logits. Others may get minus infinity, so it is for drafts."""
    drafting: bool = False
    """The choices are only drafts, so an output head in two stages may cut more of its work."""
    preceding: Sequence[int] = ()
    """N-gram embeddings need the PRECEDING_TOKENS before `start`, or as many as there are."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def listed(self) -> int:
        """Counts the pages before `tail` that attention reads."""
        return 0 if self.blocks is None else self.blocks.shape[-1]

    @property
    def tokens_read(self) -> int:
        """Counts the cached tokens that attention reads for the last row."""
        return self.start + len(self.tokens) - (self.tail - self.listed) * PAGE_TOKENS


class SampledToken(NamedTuple):
    token: int
    """This is -1 when no token had a finite logit."""
    margin: float
    """The token beat the runner-up by this much, in logits. An output head that runs in two
    stages gives only an estimate.
    """
    logprob: float
    top: list[tuple[int, float]]
    rank: int = 0
    """This counts from 1 among the logits, in the order of `top`, and is 0 if unknown."""


class PassResult(NamedTuple):
    choices: list[SampledToken]
    """There is one for each output row, in order."""
    seconds: float
    attention_seconds: float
    hidden_states: Sequence[NDArray[np.float32]] = ()
    """Each segment that asked gets [rows, width]."""

    def split(self, segments: list[Segment]) -> list[list[SampledToken]]:
        """Returns the choices of each of the pass's segments."""
        parts, first = [], 0
        for segment in segments:
            parts.append(self.choices[first : first + segment.outputs])
            first += segment.outputs
        return parts


class Constraint(Protocol):
    """Holds a grammar's state for one sequence. Only `advance` changes it."""

    def allowed(self, drafts: Sequence[int]) -> int:
        """Returns how many of these next tokens the grammar accepts."""

    def masks(self, drafts: Sequence[int]) -> NDArray[np.int32]:
        """Returns the mask before each of these accepted tokens, and after the last."""

    def advance(self, token: int) -> None: ...
