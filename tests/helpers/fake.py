"""A back end with no tensors and injected costs, for the scheduler and the planner."""

import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from qspec_llm.core.options import EngineOptions
from qspec_llm.core.program import Cache, Program
from qspec_llm.core.rows import PAGE_TOKENS, PassResult, SampledToken
from qspec_llm.engine.loop import Engine
from qspec_llm.engine.speculation.draft_model import DraftModel

VOCAB = 1 << 20


def continuation(prompt, count):
    """What the fake model says, worked out with no cache."""
    state, tokens = 0, []
    for token in prompt:
        state = hash((state, token))
    for _ in range(count):
        tokens.append(state % VOCAB)
        state = hash((state, tokens[-1]))
    return tokens


class FakeBackend:
    """Each cache slot holds a hash of the text so far, so one wrong page changes the answer."""

    name, weight_bytes, second_plane_bytes, skipped_bytes = "fake", 1000, 0, 0
    program = Program(
        ops=(),
        widths=(1, 1, 1, 1, VOCAB),
        layers=1,
        caches=(Cache(1, 16),),
        eps=1e-5,
        max_positions=1 << 16,
    )

    def __init__(self, linear=lambda bits, rows: 1.0, per_cached_token=0.0, acceptance=0.9):
        self.linear, self.per_cached_token, self.acceptance = linear, per_cached_token, acceptance
        self.clock = 0.0
        self.passes = Counter()
        self.largest_pass = 0
        self.random = random.Random(0)

    def allocate_cache(self, pages, window_pages=0, states=1):
        self.cache = [None] * (pages * PAGE_TOKENS)

    def say(self, state, position):
        return state % VOCAB

    def run(self, segments, bits, first_plane=False):
        sparse = any(segment.tail for segment in segments)
        drafting = sparse or first_plane or bits < 16
        choices = [c for segment in segments for c in self.choose(segment, drafting)]
        rows = sum(len(segment.tokens) for segment in segments)
        attention = self.per_cached_token * sum(segment.tokens_read for segment in segments)
        unread = first_plane * self.second_plane_bytes / self.weight_bytes
        seconds = self.linear(bits, rows) - unread + attention
        self.clock += seconds
        self.passes[bits, sparse] += 1
        self.largest_pass = max(self.largest_pass, rows)
        return PassResult(choices, seconds, attention)

    def choose(self, segment, drafting):
        def slot(position):
            return segment.pages[position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS

        state, drafted = self.cache[slot(segment.start - 1)] if segment.start else (0, False)
        assert drafting or not drafted, "the verifier read what a draft wrote"
        if isinstance(segment.scores, np.ndarray):
            segment.scores.fill(1)
        end = segment.start + len(segment.tokens)
        for position, token in enumerate(segment.tokens, segment.start):
            state = hash((state, token))
            self.cache[slot(position)] = state, drafting
            if position >= end - segment.outputs:
                yield self.sample(state, position + 1, drafting)

    def sample(self, state, position, drafting):
        wrong = drafting and self.random.random() > self.acceptance
        unsure = wrong or self.random.random() < 0.05
        token = (self.say(state, position) + wrong) % VOCAB
        return SampledToken(token, 0.05 if unsure else 5.0, 0.0, [])


class FakeDevice(FakeBackend):
    """The same with memory of its own, where the host waits once for a chain of draft passes."""

    model_bytes = 0

    def __init__(self, *costs, **named_costs):
        super().__init__(*costs, **named_costs)
        self.waits, self.views = 0, []

    def cache_room(self):
        return 1 << 20, "the fake has 1 MiB"

    def read_bandwidth(self):
        return 1.0

    def keep_scores(self, pages):
        return SimpleNamespace(shape=(1, 1, pages))

    def best_pages(self, scores, count):
        return SimpleNamespace(shape=(1, 1, count))

    def run_chain(self, segments, counts, bits, first_plane=False):
        steps, going = [], list(zip(segments, counts, strict=True))
        while going:
            ran = [segment for segment, _ in going]
            steps.append((ran, result := self._pass(ran, bits)))
            going = [
                (replace(segment, tokens=[choice.token], start=segment.end), count - 1)
                for (segment, count), choice in zip(going, result.choices, strict=True)
                if count > 1
            ]
        self.waits += 1
        return steps

    def run(self, segments, bits, first_plane=False):
        self.waits += 1
        return self._pass(segments, bits)

    def _pass(self, segments, bits):
        assert not any(isinstance(t, np.ndarray) for s in segments for t in (s.scores, s.blocks))
        self.views += [segment.tokens_read for segment in segments if segment.blocks]
        return super().run(segments, bits)


class FakeSmall(FakeBackend):
    """A draft model. With an acceptance rate of 1, it is right exactly when its own cache is."""

    weight_bytes = 100

    def __init__(self, linear=lambda bits, rows: 0.1 + 0.01 * rows, acceptance=1.0, positions=None):
        super().__init__(linear, acceptance=acceptance)
        self.program = replace(self.program, max_positions=positions or self.program.max_positions)
        self.rows = 0

    def run(self, segments, bits, first_plane=False):
        assert all(s.start + len(s.tokens) <= self.program.max_positions for s in segments)
        self.rows += sum(len(segment.tokens) for segment in segments)
        return super().run(segments, bits)


def fake_engine(backend=None, small=None, proposer=None, **options):
    options = EngineOptions(**{"kv_cache_tokens": 1 << 16, "draft_model": small and "s"} | options)
    backend = backend or FakeBackend()
    drafters = [DraftModel(options, small, backend)] if small else []
    return Engine(backend, options, None, drafters, proposer=proposer)


def finish(engine):
    for _ in range(100_000):
        if not engine.busy:
            return
        engine.step()
    raise AssertionError("the engine makes no progress")
