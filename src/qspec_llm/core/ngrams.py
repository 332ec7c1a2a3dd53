"""Hashed n-gram embeddings. Their tables take tens of gigabytes, so rows are read as needed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, cast

import numpy as np
from numpy.typing import NDArray

from qspec_llm.core.matrix import Floats, Weights
from qspec_llm.core.rows import Segment

HASHES = "ngram_hashes"
"""This config field holds the constants that a checkpoint stores, by layer."""
RowReader = Callable[[NDArray[np.int64]], Floats]
"""Reads the rows with these numbers."""


@dataclass(frozen=True)
class NgramTable:
    """Each head hashes the n-gram that ends at a token to one row. Shorter n-grams come first."""

    name: str
    width: int
    multipliers: tuple[int, ...]
    """There is one for each token of the longest n-gram, the newest first."""
    sizes: tuple[int, ...]
    offsets: tuple[int, ...]
    """A head has `size` rows, from its offset on."""
    separator: int
    """This token stands in for all before it, and for those before the text."""

    @property
    def shape(self) -> tuple[int, int]:
        ends = (offset + size for offset, size in zip(self.offsets, self.sizes, strict=True))
        return max(ends), self.width

    def row_numbers(self, segment: Segment) -> NDArray[np.int64]:
        """Returns [tokens, heads]."""
        reach, count = len(self.multipliers) - 1, len(segment.tokens)
        if len(segment.preceding) < min(reach, segment.start):
            raise ValueError("a model with n-gram embeddings needs a segment's preceding tokens")
        text = np.array([*[self.separator] * reach, *segment.preceding, *segment.tokens], np.int64)
        mixed, cut, hashes = text[-count:] * self.multipliers[0], np.zeros(count, bool), []
        for back, multiplier in enumerate(self.multipliers[1:], 1):
            earlier = text[-count - back : -back]
            cut |= earlier == self.separator
            mixed = mixed ^ np.where(cut, self.separator, earlier) * multiplier
            hashes.append(mixed)
        by_head = np.stack(hashes, axis=1).repeat(len(self.sizes) // reach, axis=1)
        numbers: NDArray[np.int64] = by_head % np.array(self.sizes) + np.array(self.offsets)
        return numbers


class TableWeights(Protocol):
    """The weights of a model that has n-gram tables offer this too."""

    def table(self, name: str, shape: tuple[int, int]) -> RowReader:
        """Checks that the table is there, and reads none of it."""


def open_table(weights: Weights, name: str, shape: tuple[int, int]) -> RowReader:
    return cast(TableWeights, weights).table(name, shape)


class NgramEmbeddings:
    def __init__(self, tables: Sequence[NgramTable], weights: Weights) -> None:
        self._readers = {table: open_table(weights, table.name, table.shape) for table in tables}

    def rows(self, segments: Sequence[Segment]) -> Floats:
        """Returns a row for each token, with every head of every table side by side."""
        parts = []
        for table, read in self._readers.items():
            numbers = np.concatenate([table.row_numbers(segment) for segment in segments])
            parts.append(read(numbers.ravel()).reshape(len(numbers), -1))
        return np.concatenate(parts, axis=1)
