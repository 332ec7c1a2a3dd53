"""The steps that a model is made of. `backends/reference/backend.py` defines what each one means.

Ops hand one another rows of floats in numbered buffers, each of which has one width.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from qspec_llm.core.ngrams import NgramTable


class Buffer(IntEnum):
    """The buffers that most models have. A model numbers any others from here on."""

    HIDDEN = 0
    QKV = 1
    ATTENDED = 2
    INNER = 3
    LOGITS = 4


class Epilogue(IntEnum):
    STORE = 0
    ADD = 1
    GATED = 2
    """Stores activation(first half of the outputs) * second half."""


class Activation(IntEnum):
    SILU = 0
    GELU = 1
    """GELU is approximated by tanh."""
    SIGMOID = 2
    CLAMPED_SILU = 3
    """Only `Epilogue.GATED` takes this, and gives `g * sigmoid(CLAMPED_SLOPE * g) * (up + 1)`.

    The gate g is first cut off above CLAMP_LIMIT, and `up` at that limit on both sides.
    """


CLAMP_LIMIT, CLAMPED_SLOPE = 7.0, 1.702


@dataclass(frozen=True)
class Embed:
    weights: str
    target: int
    tokens: range | None = None
    """A large table comes in parts. Each fills the rows of its own tokens."""
    hints: bool = False
    """Embeds `Segment.hints` in place of the tokens, and gives zeros to a row that has none."""


@dataclass(frozen=True)
class EmbedNgrams:
    """Looks up the n-grams that end at each token. The tables' heads lie side by side."""

    tables: tuple[NgramTable, ...]
    target: int


@dataclass(frozen=True)
class HiddenStatesIn:
    """Takes its rows from `Segment.input_hidden_states`."""

    target: int


@dataclass(frozen=True)
class Linear:
    """Matrices that read the same input, with their outputs side by side."""

    weights: tuple[str, ...]
    outputs: tuple[int, ...]
    source: int
    target: int
    norm: str | None = None
    """The weight of an RMS norm that is applied first."""
    epilogue: Epilogue = Epilogue.STORE
    biases: tuple[str, ...] = ()
    """There is one for each matrix, or none at all."""
    scale: float = 1.0
    """Multiplies the outputs, biases included, before the epilogue."""
    activation: Activation = Activation.SILU
    delicate: bool = False
    """It is not quantized, since it is small and makes decisions such as which experts run."""


@dataclass(frozen=True)
class Experts:
    """Each row goes through its best experts, and their outputs are mixed by a softmax."""

    scores: int
    experts: tuple[tuple[Linear, Linear], ...]
    """A gated product and a plain one. Only the first one's source is read from outside."""
    target: int
    active: int
    among_chosen: bool = True
    """Whether the softmax is over the chosen experts, or over all."""
    scales: str | None = None
    """A vector with one more factor for each expert."""
    epilogue: Epilogue = Epilogue.ADD
    sigmoid: bool = False
    """Each score's sigmoid takes the softmax's place. `among_chosen` divides them by their sum."""
    choice_bias: str | None = None
    """A vector that is added to the sigmoids to choose the experts, but not to mix them."""

    @property
    def source(self) -> int:
        return self.experts[0][0].source


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    """Radians a position, for each rotated pair of a head."""
    scale: float = 1.0


@dataclass(frozen=True)
class StoreKV:
    """Norms and rotates queries and keys in place, then writes keys and values to the cache."""

    cache: int
    source: int
    heads: int
    """The source holds this many query heads, then the cache's keys, then its values."""
    rope: Rope | None
    query_norm: str | None = None
    key_norm: str | None = None
    value_norm: bool = False
    """An RMS norm with no weight."""
    queries_only: bool = False
    """The layer reads a cache that another has written, and the source holds only queries."""


@dataclass(frozen=True)
class ScaleByPosition:
    """Multiplies a row's first columns by `1 + gain * log(1 + position // step)`."""

    target: int
    columns: int
    gain: float
    step: int


@dataclass(frozen=True)
class Indexer:
    """Chooses the tokens that a row attends to: its best whole blocks, and any after the last one.

    A block's key is the mean of its tokens' keys, normed, and rotated as at its first position.
    Its score is the sum of its positive products with the row's queries. Of equal scores the first
    wins. In a sparse view, it chooses among the pages that are listed for the first KV head.
    """

    cache: int
    """It keeps its keys here, in a layout of its own and never in 8 bits."""
    source: int
    heads: int
    """The source holds this many queries, then one key."""
    rope: Rope
    query_norm: str
    key_norm: str
    block: int
    budget: int
    """The chosen blocks hold this many tokens."""


@dataclass(frozen=True)
class Attend:
    cache: int
    source: int
    target: int
    heads: int
    divisor: float
    """The products of queries and keys are divided by this."""
    first: int = 0
    """Later rows do not see the positions before this one."""
    causal: bool = True
    """Without the causal mask, a row also sees the later rows of its segment."""
    sinks: str | None = None
    """A vector with a score for each head, which joins the softmax and has no value."""
    indexer: Indexer | None = None


@dataclass(frozen=True)
class DeltaNet:
    """A short causal convolution, the gated delta rule, and a gated norm of each head's output."""

    state: int
    source: int
    """Queries, keys and values, then the gates of the outputs."""
    rates: int
    """It holds how strongly a row writes to each value head, then how fast each state decays."""
    target: int
    taps: str
    """[channels, taps], as one vector."""
    log_decay: str
    decay_bias: str
    norm: str
    gate: Activation = Activation.SILU


@dataclass(frozen=True)
class ShortConv:
    """A causal convolution of each channel by itself. Its past inputs are its state."""

    source: int
    target: int
    taps: int
    weights: str
    """[channels, taps], as one vector."""
    bias: str | None = None
    gated: bool = False
    """The source holds b, c and x side by side, and the result is `c * convolution(b * x)`."""
    dilation: int = 1

    @property
    def reach(self) -> int:
        """The first tap reads so many positions back."""
        return (self.taps - 1) * self.dilation


@dataclass(frozen=True)
class Norm:
    source: int
    target: int
    weight: str
    epilogue: Epilogue = Epilogue.STORE
    group: int | None = None
    """Columns that are normed together. By default, the whole row."""


@dataclass(frozen=True)
class Gate:
    """Multiplies the target by the activation of the source.

    A narrower source has one column for each equal part of the target, such as a head.
    """

    source: int
    target: int
    activation: Activation


@dataclass(frozen=True)
class Scale:
    target: int
    factor: float | str
    """A number, or the name of a vector that holds one."""


@dataclass(frozen=True)
class SoftCap:
    """cap * tanh(x / cap)."""

    target: int
    cap: float


@dataclass(frozen=True)
class NormStreams:
    """Norms each of `Program.streams` by itself, with its own part of the weight."""

    source: int
    target: int
    weight: str


@dataclass(frozen=True)
class MixStreams:
    """Takes the mean of the streams, after multiplying them by the sigmoids of any gates."""

    source: int
    target: int
    gates: int | None


@dataclass(frozen=True)
class SpreadOverStreams:
    """Gives each part of the target that is as wide as the source `scale * source`.

    With gates, which have a column for each part, that is also multiplied by their sigmoid.
    """

    source: int
    target: int
    gates: int | None
    scale: float = 1.0
    epilogue: Epilogue = Epilogue.ADD


@dataclass(frozen=True)
class MatchStreams:
    """Gives each stream the signed square root of `dot(source, other) / sqrt(its width)`."""

    source: int
    other: int
    target: int


StreamOp = NormStreams | MixStreams | SpreadOverStreams | MatchStreams


class Span(NamedTuple):
    buffer: int
    first: int
    columns: int


@dataclass(frozen=True)
class Gather:
    """Lays columns of other buffers side by side."""

    spans: tuple[Span, ...]
    target: int


@dataclass(frozen=True)
class Scatter:
    """Spreads a small vocabulary's logits over the whole one. The rest are minus infinity."""

    source: int
    target: int
    ids: str
    """The name of a vector that holds the target's column for each column of the source."""


@dataclass(frozen=True)
class Boost:
    """Favours each row's hint h: `target[h] = max(target[h] + source[0], source[1])`."""

    source: int
    target: int


@dataclass(frozen=True)
class PickRows:
    """Keeps the rows that need logits, and every row of a segment that outputs hidden states."""

    buffers: tuple[int, ...]


@dataclass(frozen=True)
class HiddenStatesOut:
    """Outputs the hidden states that segments ask for, then keeps the rows that need logits."""

    source: int
    norm: str | None
    """The weight of an RMS norm for the source. Other buffers are output as they are."""
    layers: tuple[int, ...] = ()
    """The buffers to output side by side, where that is not the source alone."""

    @property
    def buffers(self) -> tuple[int, ...]:
        return self.layers or (self.source,)


Op = (
    Embed
    | EmbedNgrams
    | StreamOp
    | ScaleByPosition
    | HiddenStatesIn
    | Linear
    | Experts
    | StoreKV
    | Attend
    | DeltaNet
    | ShortConv
    | Norm
    | Gate
    | Scale
    | SoftCap
    | Gather
    | Scatter
    | Boost
    | PickRows
    | HiddenStatesOut
)


def live_before(op: Op, live_after: frozenset[int]) -> frozenset[int]:
    """The buffers whose rows are still needed, by this op or by later ones."""
    match op:
        case Embed(tokens=range(start=start)) if start:
            return live_after | {op.target}
        case Embed() | EmbedNgrams() | HiddenStatesIn():
            return live_after - {op.target}
        case Linear() | Norm() | Experts():
            read = {op.source, op.scores} if isinstance(op, Experts) else {op.source}
            if op.epilogue == Epilogue.ADD:
                read.add(op.target)
            return live_after - {op.target} | read
        case MixStreams() | SpreadOverStreams():
            adds = isinstance(op, SpreadOverStreams) and op.epilogue == Epilogue.ADD
            others = {op.gates, op.target if adds else None}
            return live_after - {op.target} | {op.source, *(b for b in others if b is not None)}
        case MatchStreams():
            return live_after - {op.target} | {op.source, op.other}
        case Attend(indexer=Indexer(source=index)):
            return live_after - {op.target} | {op.source, index}
        case Attend() | Scatter() | ShortConv() | NormStreams():
            return live_after - {op.target} | {op.source}
        case DeltaNet():
            return live_after - {op.target} | {op.source, op.rates}
        case Gather():
            return live_after - {op.target} | {span.buffer for span in op.spans}
        case Gate() | Boost():
            return live_after | {op.source, op.target}
        case Scale() | ScaleByPosition() | SoftCap():
            return live_after | {op.target}
        case StoreKV():
            return live_after | {op.source}
        case HiddenStatesOut():
            return live_after | {op.source, *op.layers}
        case PickRows():
            return live_after
