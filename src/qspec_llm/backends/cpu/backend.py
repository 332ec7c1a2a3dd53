"""The native CPU back end: hands a Program to csrc/ once, then makes one call a pass."""

import os
import subprocess
import sys
import time
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from qspec_llm.backends import _native
from qspec_llm.backends.cpu.loader import Loader, PackedTable
from qspec_llm.core import checks, machine
from qspec_llm.core.errors import InputError
from qspec_llm.core.matrix import Floats, Weights
from qspec_llm.core.ngrams import NgramEmbeddings
from qspec_llm.core.program import Program
from qspec_llm.core.rows import PassResult, SampledToken, Segment

instruction_sets = _native.instruction_sets
"""Lists the kernel sets that this processor runs, fastest first."""


def chosen_instruction_set() -> str:
    available = instruction_sets()
    return checks.one_of("QSPEC_ISA", os.environ.get("QSPEC_ISA") or available[0], available)


def read_bandwidth(threads: int) -> float:
    """Measures the bytes a second read from a buffer far larger than any cache.

    A child process measures it, so that the buffer does not count as this one's peak memory.
    """
    size = min(1 << 30, machine.free_memory() // 4)
    call = f"read_bandwidth({chosen_instruction_set()!r}, {threads}, {size})"
    code = f"from {_native.__name__} import read_bandwidth; print({call})"
    return float(subprocess.check_output([sys.executable, "-P", "-c", code]))


def search_grids(search: object, codes: Floats, scales: Floats) -> None:
    """Fills in the best codes and scales for a `quantize.grids.Search`."""
    _native.search_grids(chosen_instruction_set(), search, codes, scales)


class CpuBackend:
    def __init__(
        self,
        program: Program,
        weights: Weights,
        threads: int | None = None,
        isa: str | None = None,
        lender: "CpuBackend | None" = None,
    ) -> None:
        """A draft head reads the embedding and the output head of its `lender`."""
        self.program = program
        self.threads = threads or machine.usable_cores()
        self.isa = isa or chosen_instruction_set()
        self.name = f"cpu ({self.isa}, {self.threads} thread{'s' * (self.threads > 1)})"
        self.model = _native.Model(self.isa, self.threads, list(program.widths), program.eps)
        borrowed = {}
        if lender is not None:
            for name, table in lender.tables.items():
                lent = self.model.borrow_weights(lender.model, table.weights)
                borrowed[name] = table._replace(weights=lent)
        loader = Loader(self.model, program, weights, borrowed)
        self.tables: dict[str, PackedTable] = loader.load()
        tables = program.ngram_tables
        self._ngrams = NgramEmbeddings(tables, weights) if tables else None
        machine.return_freed_memory()  # The originals of the last matrices, which nothing reuses.
        self.weight_bytes = self.model.weight_bytes()
        self.skipped_bytes = loader.head_second_plane_bytes
        self.second_plane_bytes = self.model.second_plane_bytes() - self.skipped_bytes

    def allocate_cache(self, pages: int, window_pages: int = 0, states: int = 1) -> None:
        try:
            self.model.allocate_cache(pages, window_pages or pages, states)
        except MemoryError:
            raise InputError("the KV cache does not fit in memory; lower kv_cache_tokens") from None

    def run(self, segments: list[Segment], bits: int, first_plane: bool = False) -> PassResult:
        start = time.perf_counter()
        rows, attention = self.model.run(self._with_ngrams(segments), bits, first_plane)
        choices, hidden = list(map(SampledToken._make, rows)), []
        if counts := [len(segment.tokens) for segment in segments if segment.output_hidden_states]:
            states = self.model.hidden_states().reshape(sum(counts), -1)
            hidden = [states[a:b] for a, b in pairwise(accumulate(counts, initial=0))]
        return PassResult(choices, time.perf_counter() - start, attention, hidden)

    def logits(self, segments: list[Segment], bits: int, first_plane: bool = False) -> Floats:
        return self.model.logits(self._with_ngrams(segments), bits, first_plane)

    def _with_ngrams(self, segments: list[Segment]) -> list[Segment]:
        """N-gram embeddings are read from disk here, and go in as a head's hidden states do."""
        if self._ngrams is None:
            return segments
        ends = list(accumulate(len(segment.tokens) for segment in segments))
        parts = zip(segments, np.split(self._ngrams.rows(segments), ends[:-1]), strict=True)
        return [replace(segment, input_hidden_states=rows) for segment, rows in parts]
