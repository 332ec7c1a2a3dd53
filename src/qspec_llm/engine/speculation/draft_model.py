"""A smaller model with the same tokenizer drafts, from a KV cache of its own."""

from dataclasses import replace

import numpy as np

from qspec_llm.backends import Backend
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.rows import MASK_BITS, PAGE_TOKENS, SampledToken, Segment
from qspec_llm.engine.cache.manager import KVCacheManager
from qspec_llm.engine.cache.size import CacheSize
from qspec_llm.engine.round import Round
from qspec_llm.engine.sequence import Sequence
from qspec_llm.engine.speculation.acceptance import Proposal
from qspec_llm.engine.speculation.costs import PassKind
from qspec_llm.engine.speculation.draft import Draft
from qspec_llm.engine.speculation.proposer import Candidate, DraftConfig, Drafter

BITS = 8
"""A16 is accepted no more and costs more for each row. A4 is accepted less, and no faster."""
ASSUMED_ACCEPTANCE = 0.75
"""This is SmolLM2-135M's rate under 1.7B on chat."""
SHORT_BACKLOG = 2 * PAGE_TOKENS
"""Up to this many known tokens ride in a drafting pass. More get a prefill of their own."""


class DraftModel(Drafter):
    option = "model"

    def __init__(self, options: EngineOptions, backend: Backend, target: Backend) -> None:
        self.backend, self._options = backend, options
        self._shared_vocab = min(backend.program.vocab, target.program.vocab)
        self._padded_alike = backend.program.vocab == target.program.vocab
        kind = PassKind("model", BITS, backend.weight_bytes / target.weight_bytes)
        self._config = DraftConfig("model", kind, ASSUMED_ACCEPTANCE)
        self._mirrors: dict[Sequence, Sequence] = {}
        """Holds each sequence as this model's cache has it."""
        self._pages_on_disk: dict[Sequence, int] = {}

    def allocate_cache(self, size: CacheSize) -> None:
        self.cache = KVCacheManager(self.backend, size, self._options)
        self._longest = min(size.longest, self.backend.program.max_positions)

    def reset_prefix_cache(self) -> None:
        self.cache.reset_prefix_cache()

    def candidates(self, drafts: list[Draft]) -> list[Candidate]:
        backlogs = {}
        for draft in drafts:
            if draft.context < self._longest:
                mirror = self._mirrors.get(draft.sequence)
                if mirror is None:
                    cached = self._cached_pages(draft.sequence) * PAGE_TOKENS
                else:
                    cached = mirror.num_computed_tokens
                # The last token, and the one before it after a full acceptance, come with a pass.
                backlogs[draft] = max(draft.context - cached - 2, 0)
        return [Candidate(self, self._config, backlogs)]

    def propose(self, round: Round, drafts: list[Draft]) -> list[list[Proposal]]:
        segments, rows = dict[Draft, Segment](), self._options.max_num_batched_tokens
        for draft in drafts:
            # Each starts after the prefill of those before it, whose pages it may then share.
            mirror = self._start(draft.sequence) if rows else self._mirrors.get(draft.sequence)
            if mirror is None:
                continue
            rows -= self._prefill(round, mirror, rows)
            if mirror.pending <= SHORT_BACKLOG and (segment := self._segment(draft, mirror)):
                segments[draft] = segment
        choices = dict(zip(segments, self._run(round, list(segments.values())), strict=True))
        return [draft.read(choices[draft]) if draft in choices else [] for draft in drafts]

    def accept(self, round: Round) -> None:
        """Keeps the rows that it wrote for tokens that the verifier accepted."""
        if round.plan is None or round.plan.candidate.proposer is not self:
            return
        for sequence, draft in round.drafts.items():
            if rows := draft.rows_cached(sequence.tokens[draft.context : -1]):
                computed = min(draft.context - 1 + rows, len(sequence.tokens) - 1)
                self.cache.advance(self._mirrors[sequence], computed)

    def release(self, sequence: Sequence) -> None:
        self._pages_on_disk.pop(sequence, None)
        if (mirror := self._mirrors.pop(sequence, None)) is not None:
            self.cache.release(mirror)

    def _cached_pages(self, sequence: Sequence) -> int:
        """The planner asks in every round, but the disk is looked at only once."""
        if self.cache.disk and sequence not in self._pages_on_disk:
            self._pages_on_disk[sequence] = self.cache.disk.find_prefix(sequence).pages
        return max(self.cache.find_prefix(sequence).pages, self._pages_on_disk.get(sequence, 0))

    def _start(self, sequence: Sequence) -> Sequence | None:
        """Returns the sequence's mirror, or None while the cache has no room for it."""
        if sequence not in self._mirrors:
            mirror = sequence.mirror()
            admission = self.cache.admission(mirror)
            if admission is None or self.cache.preemptions_for(admission):
                return None
            self.cache.reserve(admission)
            if not self.cache.start(mirror, admission):
                return None
            self._mirrors[sequence] = mirror
        return self._mirrors[sequence]

    def _prefill(self, round: Round, mirror: Sequence, most_rows: int) -> int:
        """Runs a chunk of a long backlog, and returns its rows."""
        count = min(self.cache.max_rows(mirror), mirror.pending - 1, most_rows)
        is_short = mirror.pending <= min(SHORT_BACKLOG, self.cache.max_rows(mirror))
        if is_short or not count or not self.cache.grow(mirror):
            return 0
        self.cache.prepare(mirror, count)
        self._run(round, [mirror.committing(mirror.segment(count, []), count)])
        self.cache.advance(mirror, mirror.num_computed_tokens + count)
        return count

    def _segment(self, draft: Draft, mirror: Sequence) -> Segment | None:
        if self.cache.max_rows(mirror) < mirror.pending or not self.cache.grow(mirror):
            return None
        room = self.cache.room_for_drafts(mirror, min(draft.room, self._longest - draft.context))
        if room <= len(draft.tokens):
            return None
        draft.room, known = room, mirror.pending - 1
        del draft.lookahead[room - len(draft.tokens) :]
        if draft.inputs is not None:
            return draft.next_segment(mirror)
        self.cache.prepare(mirror, known)
        return mirror.committing(draft.next_segment(mirror), known)

    def _run(self, round: Round, segments: list[Segment]) -> list[list[SampledToken]]:
        if not segments:
            return []
        if not self._padded_alike:
            segments = list(map(self._fit_vocabulary, segments))
        result = self.backend.run(segments, BITS)
        round.record(self._config.kind, segments, result)
        return result.split(segments)

    def _fit_vocabulary(self, segment: Segment) -> Segment:
        """Keeps to the ids that both models have. The rest are padding, with no text."""
        limit, sampling, masks = self._shared_vocab, segment.sampling, segment.masks
        sampling = replace(
            sampling,
            id_limit=min(sampling.id_limit, limit),
            logit_bias=tuple(entry for entry in sampling.logit_bias if entry[0] < limit),
            banned=tuple(token for token in sampling.banned if token < limit),
        )
        if masks is not None:
            words = -(-self.backend.program.vocab // MASK_BITS)
            masks = np.pad(masks[:, :words], [(0, 0), (0, max(words - masks.shape[1], 0))])
        return replace(
            segment,
            tokens=[min(token, limit - 1) for token in segment.tokens],
            history=[min(token, limit - 1) for token in segment.history],
            sampling=sampling,
            masks=masks,
        )
