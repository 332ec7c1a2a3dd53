"""The loop: schedule, draft, verify, commit. Plain decoding is a round with no drafts."""

import itertools
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

from qspec_llm.backends import Backend, DeviceBackend, open_backend
from qspec_llm.core import checks, machine
from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.errors import InputError, ModelError
from qspec_llm.core.options import PRECISIONS, DraftSpec, EngineOptions
from qspec_llm.core.params import SamplingParams
from qspec_llm.core.results import Piece, RequestOutput, Source, Stats
from qspec_llm.core.rows import PAGE_TOKENS, Choice, Constraint, Segment, pages_for
from qspec_llm.engine.drafter import Draft, Drafter
from qspec_llm.engine.generation import Generation
from qspec_llm.engine.pages import PagePool
from qspec_llm.engine.scheduler import Scheduler
from qspec_llm.engine.sequence import Sequence
from qspec_llm.models import build_program
from qspec_llm.text.tokenizer import Tokenizer

CACHE_SHARE = 0.5
"""Of the memory that is free once the weights are loaded."""
TOTALS = (
    "rounds",
    "drafted",
    "accepted",
    "verifications",
    "drafted_verifications",
    "prompt_tokens",
    "generated_tokens",
)


class Engine:
    """For one thread at a time, except `check` and `stats`."""

    def __init__(
        self,
        backend: Backend,
        options: EngineOptions,
        tokenizer: Tokenizer | None = None,
        pool: PagePool | None = None,
    ) -> None:
        self.backend, self.options, self.tokenizer = backend, options, tokenizer
        self.bits = PRECISIONS[options.precision]
        self.max_model_len = options.max_model_len or backend.program.max_positions
        if pool is None:
            self.max_model_len, pages = _size_cache(backend, options)
            backend.allocate_cache(pages)
            pool = PagePool(pages)
        self.kv_cache_tokens = pool.size * PAGE_TOKENS
        self.scheduler = Scheduler(
            pool,
            options.max_num_seqs,
            options.max_num_batched_tokens,
            options.enable_prefix_caching,
        )
        spec = DraftSpec.parse(options.draft)
        submit = backend.submit if isinstance(backend, DeviceBackend) else None
        self.drafter = Drafter(spec, options.spec_tokens, backend.program, self.bits, submit)
        self._generations: dict[Sequence, Generation] = {}
        self._request_ids = itertools.count()
        self._totals = Counter(dict.fromkeys(TOTALS, 0))

    @classmethod
    def load(cls, model: ModelAssets, options: EngineOptions) -> Self:
        program = build_program(model.config, options.max_model_len)
        longest = options.max_model_len or program.max_positions
        tokenizer = Tokenizer(model.text, longest) if model.text else None
        backend = open_backend(options.device, program, model.weights, options.threads, options)
        return cls(backend, options, tokenizer)

    def twin(self, **changes: Any) -> Self:
        """An engine with other drafting options, over the same weights and cache pages.

        This is for comparing the two: only one of them may be inside a call at a time.
        """
        options = replace(self.options, max_model_len=self.max_model_len, **changes)
        if options.precision != self.options.precision:
            raise InputError("engines that share a cache must have the same precision")
        return type(self)(self.backend, options, self.tokenizer, self.scheduler.pool)

    @property
    def busy(self) -> bool:
        return bool(self._generations)

    def check(self, prompt: list[int], params: SamplingParams) -> int:
        """Refuses a request that cannot run. Returns the most tokens that it may reach."""
        length, last_id = len(prompt), self.backend.program.vocab - 1
        if not length:
            raise InputError("the prompt is empty")
        if length + (params.max_tokens != 0) > self.max_model_len:
            raise InputError(
                f"the prompt has {length} tokens, which leaves no room for an answer within "
                f"max_model_len ({self.max_model_len})"
            )
        # The last token of an answer is never written to the cache.
        fitting = self.kv_cache_tokens + 1
        wanted = max(fitting - length, 1) if params.max_tokens is None else params.max_tokens
        max_length = min(length + wanted, self.max_model_len)
        if max(max_length, length + 1) > fitting:
            raise InputError(
                f"the request needs {max_length} tokens ({length} in the prompt), but the KV cache "
                f"holds {self.kv_cache_tokens}; lower max_tokens or raise kv_cache_tokens"
            )
        for name, ids in (
            ("a prompt token id", prompt),
            ("a stop token id", params.stop_token_ids or ()),
            ("a logit_bias token id", params.logit_bias or ()),
        ):
            for token in ids:
                if type(token) is not int or not 0 <= token <= last_id:
                    checks.integer(name, token, 0, last_id)
        if params.stop and self.tokenizer is None:
            raise InputError("stop strings need a model with a tokenizer")
        return max_length

    def add(
        self,
        prompt: Iterable[int],
        params: SamplingParams,
        constraint: Callable[[], Constraint] | None = None,
        begun: Mapping[int, list[int]] | None = None,
    ) -> RequestOutput:
        """Queues a request. The result fills up as `step` is called.

        `begun` holds, by choice, the tokens that another engine has made for the same seeded
        request. They are in the result at once, without log-probabilities, and in no piece.
        """
        ids = list(prompt)
        max_length = self.check(ids, params)
        request = RequestOutput(next(self._request_ids), list(map(int, ids)), [])
        seed = secrets.randbits(64) if params.seed is None else params.seed
        vocab = self.backend.program.vocab
        constraints = [constraint() if constraint else None for _ in range(params.n)]
        for index, state in enumerate(constraints):
            generation = Generation(request, params, seed, max_length, vocab, self.tokenizer, state)
            if begun and begun.get(index):
                generation.replay(begun[index])
            if not generation.output.finish_reason:
                self._generations[generation.sequence] = generation
                self.scheduler.add(generation.sequence)
        return request

    def cancel(self, *requests: RequestOutput) -> None:
        ids = {request.request_id for request in requests if not request.finished}
        for generation in list(self._generations.values()) if ids else ():
            if generation.request.request_id in ids:
                generation.output.finish_reason = "abort"
                self._remove(generation.sequence)

    def step(self) -> list[Piece]:
        """One round. Returns a piece for each sequence that gained tokens or ended."""
        counts = self.scheduler.schedule()
        if not counts:
            return []
        drafts = self._draft(counts)
        segments = [self._segment(s, count, drafts.get(s)) for s, count in counts.items()]
        result = self.backend.run(segments, self.bits)
        if drafts:
            self.drafter.settle()

        pieces, first, gained = [], 0, 0
        for (sequence, count), segment in zip(counts.items(), segments, strict=True):
            choices = result.choices[first : (first := first + segment.outputs)]
            if piece := self._commit(sequence, count, segment, choices, drafts.get(sequence)):
                pieces.append(piece)
                gained += len(piece.token_ids)
        self._totals["rounds"] += 1
        self._totals["generated_tokens"] += gained
        self.drafter.finish_round(segments, result, list(drafts.values()), gained)
        return pieces

    def stats(self) -> Stats:
        scheduler = self.scheduler
        return Stats(
            self._totals,
            preemptions=scheduler.preemptions,
            cached_tokens=scheduler.cached_tokens,
            kv_tokens_in_use=scheduler.pool.in_use * PAGE_TOKENS,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
        )

    def _draft(self, counts: dict[Sequence, int]) -> dict[Sequence, Draft]:
        if not self.drafter.most:
            return {}
        decoding = [s for s in counts if s.pending == 1 and s.may_draft and s.unscored is None]
        spare = self.scheduler.max_rows - sum(counts.values())
        if not decoding or not spare or self.drafter.rests():
            return {}
        rooms = {}
        for index, sequence in enumerate(decoding):
            share = min(self.drafter.most, -(-spare // (len(decoding) - index)))
            rooms[sequence] = max(self.scheduler.room_for_drafts(sequence, share), 0)
            spare -= rooms[sequence]
        return self.drafter.propose(rooms, self.backend.run)

    def _segment(self, sequence: Sequence, count: int, draft: Draft | None) -> Segment:
        """The verifier's rows. They start at the watermark, so they overwrite every draft's KV."""
        segment = sequence.segment(count, draft.tokens if draft else [])
        params = self._generations[sequence].params
        if params.logprobs is not None:
            segment.logprobs = params.logprobs
        if params.prompt_logprobs is not None:
            segment.prompt_logprobs = params.prompt_logprobs
        self.drafter.ask_for_scores(sequence, segment)
        return segment

    def _commit(
        self,
        sequence: Sequence,
        count: int,
        segment: Segment,
        choices: list[Choice],
        draft: Draft | None,
    ) -> Piece | None:
        generation, totals = self._generations[sequence], self._totals
        if scored := len(segment.targets):
            generation.score_prompt(choices[:scored])
        if count < sequence.pending:
            self.scheduler.advance(sequence, sequence.verified + count)
            return None
        known, output = len(sequence.tokens), generation.output
        if known > sequence.prompt_length:
            totals["verifications"] += 1
        elif output.index == 0:
            totals["prompt_tokens"] += known
            generation.request.num_cached_tokens = sequence.cached_tokens or 0

        sources: list[Source] = ["verifier"]
        if draft:
            sources[:0] = draft.sources[: self.drafter.observe(draft, choices)]
        piece = generation.extend(zip(choices[scored:], sources, strict=False))
        accepted = min(len(sources) - 1, len(piece.token_ids))
        if draft and draft.tokens:
            output.drafted += len(draft.tokens)
            output.accepted += accepted
            totals.update(drafted=len(draft.tokens), accepted=accepted, drafted_verifications=1)
        self.scheduler.advance(sequence, known + accepted)
        if piece.finish_reason:
            self._remove(sequence)
        return piece

    def _remove(self, sequence: Sequence) -> None:
        del self._generations[sequence]
        self.scheduler.remove(sequence)
        self.drafter.forget(sequence)


def _size_cache(backend: Backend, options: EngineOptions) -> tuple[int, int]:
    """The longest sequence, and the pages in the pool."""
    length = options.max_model_len or backend.program.max_positions
    if options.kv_cache_tokens is not None:
        return length, pages_for(options.kv_cache_tokens)
    if isinstance(backend, DeviceBackend):
        (room, why), remedy = backend.cache_room(), "raise gpu_memory_utilization"
    else:
        room, remedy = int(CACHE_SHARE * machine.free_memory()), "set kv_cache_tokens"
        why = f"half of the free memory is {room >> 20} MiB"
    page_bytes = PAGE_TOKENS * backend.program.kv_bytes_per_token
    pages = min(room // page_bytes, options.max_num_seqs * pages_for(length))
    needed = pages_for(options.max_model_len or 1)
    if pages < needed:
        raise ModelError(
            f"a KV cache of {needed * PAGE_TOKENS} tokens needs {needed * page_bytes >> 20} MiB, "
            f"and {why}; lower max_model_len or {remedy}"
        )
    return min(length, pages * PAGE_TOKENS), pages
