"""A model as a flat list of ops. `backends/reference.py` defines what each one means."""

from dataclasses import dataclass
from enum import IntEnum


class Buffer(IntEnum):
    """Rows of floats that ops hand to one another."""

    HIDDEN = 0
    QKV = 1
    ATTENDED = 2
    INNER = 3
    LOGITS = 4


class Epilogue(IntEnum):
    STORE = 0
    ADD = 1
    SWIGLU = 2
    """Stores silu(first half of the outputs) * second half."""


@dataclass(frozen=True)
class Embed:
    weights: str
    target: Buffer


@dataclass(frozen=True)
class Linear:
    """Matrices that read the same input, with their outputs side by side."""

    weights: tuple[str, ...]
    outputs: tuple[int, ...]
    source: Buffer
    target: Buffer
    norm: str | None = None
    """The weight of an RMS norm that is applied first."""
    epilogue: Epilogue = Epilogue.STORE
    biases: tuple[str, ...] = ()
    """One for each matrix, or none."""


@dataclass(frozen=True)
class StoreKV:
    """Rotates queries and keys in place, then writes keys and values to the cache."""

    layer: int
    source: Buffer
    query_norm: str | None = None
    key_norm: str | None = None


@dataclass(frozen=True)
class Attend:
    layer: int
    source: Buffer
    target: Buffer
    window: int = 0
    """A row sees this many positions, its own included; 0 for all."""


@dataclass(frozen=True)
class PickRows:
    """Keeps only the rows that need logits."""

    buffers: tuple[Buffer, ...]


Op = Embed | Linear | StoreKV | Attend | PickRows


@dataclass(frozen=True)
class Program:
    ops: tuple[Op, ...]
    widths: tuple[int, ...]
    """Indexed by `Buffer`."""
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    frequencies: tuple[float, ...]
    """Radians a position, for each rotated pair of a head."""
    rotary_scale: float
    max_positions: int

    @property
    def vocab(self) -> int:
        return self.widths[Buffer.LOGITS]

    @property
    def kv_bytes_per_token(self) -> int:
        return 2 * 2 * self.layers * self.kv_heads * self.head_dim

    def matrices(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of every matrix, by name."""
        shapes = {}
        for op in self.ops:
            if isinstance(op, Embed):
                shapes[op.weights] = (self.vocab, self.widths[op.target])
            elif isinstance(op, Linear):
                for name, outputs in zip(op.weights, op.outputs, strict=True):
                    shapes[name] = (outputs, self.widths[op.source])
        return shapes

    def vectors(self) -> dict[str, int]:
        """The length of every norm weight and bias, by name."""
        lengths: dict[str, int] = {}
        for op in self.ops:
            if isinstance(op, Linear):
                lengths.update(zip(op.biases, op.outputs, strict=False))
                if op.norm:
                    lengths[op.norm] = self.widths[op.source]
            elif isinstance(op, StoreKV):
                lengths.update((n, self.head_dim) for n in (op.query_norm, op.key_norm) if n)
        return lengths
