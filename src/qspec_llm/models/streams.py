"""Builds a model with several residual streams, which each block reads and writes through gates."""

from typing import Any

from qspec_llm.core.ops import (
    Activation,
    Embed,
    Gate,
    Gather,
    MixStreams,
    NormStreams,
    Span,
    SpreadOverStreams,
)
from qspec_llm.models.builder import EMBEDDING, HIDDEN, Builder
from qspec_llm.models.config import Config

MAX_STREAMS = 16
MOST_WRITTEN = 2.0
"""A stream takes between none and this many times a block's output."""


class StreamsBuilder(Builder):
    """Blocks read `source`, which `read_streams` fills, and need no norm of their own."""

    def __init__(self, config: Config) -> None:
        super().__init__(config, streams=config.size("hc_count", limit=MAX_STREAMS, least=2))
        self.wide = self.streams * self.hidden
        self.source = self.buffer("block's input", self.hidden)
        self.output = self.buffer("block's output", self.hidden)
        self.shares = self.buffer("streams' shares", self.streams)

    def embed(self, scale: float = 1.0) -> None:
        assert scale == 1
        copies = (Span(self.source, 0, self.hidden),) * self.streams
        self.add(Embed(EMBEDDING, self.source), Gather(copies, HIDDEN))

    def normed(self, source: int, weight: str, role: str = "normed streams") -> int:
        self.add(NormStreams(source, target := self.buffer(role, self.wide), weight))
        return target

    def read_streams(self, at: str, writes: bool = True) -> None:
        """If the block `writes`, this also works out each stream's share of its output."""
        normed, scale = self.normed(HIDDEN, f"{at}hc_norm.weight"), 1 / self.streams
        if writes:
            shares = {"block_inject_weight": self.streams}
            self.linear(at, shares, normed, "streams' shares", scale=scale, delicate=True)
        down = {"input_mix_weight_down": self.config.size("hc_lowrank")}
        low = self.linear(at, down, normed, "low rank", scale=scale)
        self.add(Gate(low, low, Activation.SIGMOID))  # A value times its own sigmoid is SiLU.
        gates = self.linear(at, {"input_mix_weight_up": self.wide}, low, "streams' gates")
        self.add(MixStreams(normed, self.source, gates))

    def write_streams(self) -> None:
        self.add(SpreadOverStreams(self.output, HIDDEN, self.shares, MOST_WRITTEN))

    def add_to_hidden(self, name: str, source: int, **options: Any) -> None:
        self.linear(name, {"": self.hidden}, source, "block's output", **options)
        self.write_streams()
