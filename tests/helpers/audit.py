"""Labels everything in an engine's caches with who wrote it, and fails on a read of another's.

It wraps any back end, real or fake, and sees only the segments. What a sequence may read follows
from its own tokens, so the check does not trust the pools or their keys.
"""

from typing import NamedTuple

import numpy as np

from qspec_llm.backends.cpu.entries import CacheEntries, EntryKind
from qspec_llm.core.rows import PAGE_TOKENS
from qspec_llm.engine.speculation.draft_model import DraftModel


class Label(NamedTuple):
    text: int
    """A hash of the salt and of every token up to this one."""
    exact: bool
    """False for what the model wrote in a draft pass."""


def audit(engine):
    """Puts the engine's model and drafters under the check, and returns the engine."""
    Audit(engine, engine.backend, engine.cache.size.window, engine.bits)
    for drafter in engine.drafters:
        window = drafter.cache.size.window if isinstance(drafter, DraftModel) else 0
        Audit(engine, drafter.backend, window, None)
    return engine


class Audit:
    def __init__(self, engine, backend, window, verifier_bits):
        self.engine, self.program, self.window = engine, backend.program, window
        self.verifier_bits = verifier_bits
        self.pages, self.window_pages, self.states = {}, {}, {}
        self.texts = {}
        """Holds the hash of each sequence's text at each length, as this model last saw it."""
        # A back end may serve one engine after another.
        self.run = getattr(backend, "unaudited_run", backend.run)
        backend.unaudited_run, backend.run, backend.audit = self.run, self.audited_run, self

    def audited_run(self, segments, bits, first_plane=False):
        exact = self.verifier_bits in (bits, None) and not first_plane
        if self.verifier_bits and any(segment.tail for segment in segments):
            exact = False
        running = {id(sequence.sampling): sequence for sequence in self.engine.scheduler.running}
        streams = {sequence.sampling.stream: sequence for sequence in running.values()}
        owners = [running.get(id(s.sampling)) or streams[s.sampling.stream] for s in segments]
        texts = [self.text_of(*pair) for pair in zip(owners, segments, strict=True)]
        # Every write comes before any read, so that two segments with one page are caught.
        for segment, text in zip(segments, texts, strict=True):
            for position in range(segment.start, segment.end):
                for cache, pages, _ in self.caches(segment):
                    cache[slot(pages, position)] = Label(text[position + 1], exact)
        for segment, text in zip(segments, texts, strict=True):
            self.check_pages(segment, text, exact)
        if self.program.state_bytes:
            self.check_states(segments, texts)
        return self.run(segments, bits, first_plane)

    def text_of(self, sequence, segment):
        text = self.texts.setdefault(sequence, [hash(sequence.cache_salt)])
        known = min(len(sequence.tokens), segment.end)
        # Only a round's drafts can have changed since this model last saw the sequence.
        start = max(min(len(text) - 1, known) - 2 * PAGE_TOKENS - 1, 0)
        drafted, earlier = segment.tokens[max(known - segment.start, 0) :], text[known + 1 :]
        del text[start + 1 :]
        for token in sequence.tokens[start:known]:
            text.append(hash((text[-1], token)))
        text += earlier[: max(segment.start - known, 0)]
        for token in drafted:
            text.append(hash((text[-1], token)))
        assert len(text) == segment.end + 1, "a segment starts after a position that nobody wrote"
        return text

    def caches(self, segment):
        """Yields each kind of cache that the model has, with its page table and window."""
        windows = {cache.window for cache in self.program.caches}
        if 0 in windows:
            yield self.pages, segment.pages, 0
        if max(windows, default=0):
            yield self.window_pages, segment.window_pages or segment.pages, max(windows)

    def check_pages(self, segment, text, exact):
        blocks = segment.blocks
        listed = set(blocks.ravel().tolist()) if hasattr(blocks, "ravel") else set()
        for cache, pages, window in self.caches(segment):
            for position in range(max(segment.start - window + 1, 0) if window else 0, segment.end):
                if position // PAGE_TOKENS >= segment.tail or position // PAGE_TOKENS in listed:
                    label = cache.get(slot(pages, position))
                    assert label and label.text == text[position + 1], "it read another's page"
                    assert label.exact or not exact, "the verifier read what a draft wrote"

    def check_states(self, segments, texts):
        """A slot holds the text's hash at each position where a pass may start."""
        written = [slot for s in segments for slot in (s.state, *dict(s.saves).values())]
        assert len(set(written)) == len(written), "two segments write one state"
        assert not set(written) & {segment.restore for segment in segments}
        for segment, text in zip(segments, texts, strict=True):
            held = self.states.get(segment.restore if segment.restore >= 0 else segment.state, {})
            assert not segment.start or held.get(segment.start) == text[segment.start], (
                "it read another's state"
            )
            committed = segment.end if segment.committed < 0 else segment.committed
            self.states[segment.state] = {p: text[p] for p in range(committed, segment.end + 1)}
            for position, saved in segment.saves:
                assert segment.start <= position <= committed
                self.states[saved] = {position: text[position]}


class LabelledEntries(CacheEntries):
    """Takes the place of the disk cache's own class, so that labels go to disk with their bytes."""

    def __init__(self, backend, kinds):
        super().__init__(backend, kinds)
        self.backend, self.kinds, self.own_size = backend, kinds, self.size
        self.size += bool(self.size) * 2 * PAGE_TOKENS * 2 * 8

    def places(self, entry, buffer):
        """Yields each table of labels with a key into it, and the two numbers that hold a label."""
        audit, rows = self.backend.audit, buffer[self.own_size :].view(np.int64).reshape(2, -1, 2)
        tables = {EntryKind.FULL_PAGE: audit.pages, EntryKind.WINDOW_PAGE: audit.window_pages}
        for (kind, table), own in zip(tables.items(), rows, strict=True):
            for place, row in enumerate(own if kind in self.kinds else ()):
                yield table, (entry, place), row

    def copy_out(self, entry, buffer):
        super().copy_out(entry, buffer[: self.own_size])
        buffer = np.asarray(buffer)
        buffer[self.own_size :] = 0
        for table, key, row in self.places(entry, buffer):
            row[:] = table.get(key, (0, False))
        if EntryKind.STATE in self.kinds:
            buffer[-16:].view(np.int64)[:] = max(self.backend.audit.states[entry].items())

    def copy_in(self, entry, end, buffer):
        super().copy_in(entry, end, buffer[: self.own_size])
        buffer = np.asarray(buffer)
        for table, key, row in self.places(entry, buffer):
            table[key] = Label(*row.tolist())
        if EntryKind.STATE in self.kinds:
            self.backend.audit.states[entry] = dict([buffer[-16:].view(np.int64).tolist()])


def slot(pages, position):
    page = pages[position // PAGE_TOKENS]
    assert page >= 0, "it used a page that was freed"
    return page, position % PAGE_TOKENS
