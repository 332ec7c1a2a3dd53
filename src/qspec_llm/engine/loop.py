"""The loop: schedule, propose, verify, commit, learn. Plain decoding is a round with no drafts."""

import itertools
import secrets
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Self

from qspec_llm.backends import Backend
from qspec_llm.core import checks
from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.errors import InputError
from qspec_llm.core.options import PRECISIONS, EngineOptions
from qspec_llm.core.params import SamplingParams
from qspec_llm.core.results import DraftRound, Piece, RequestOutput, Source, Stats
from qspec_llm.core.rows import Constraint
from qspec_llm.engine.cache.manager import KVCacheManager
from qspec_llm.engine.cache.pages import salt_key
from qspec_llm.engine.cache.size import size_caches
from qspec_llm.engine.choices import ChoiceSequence
from qspec_llm.engine.fingerprint import deferred_fingerprint
from qspec_llm.engine.generation import Generation
from qspec_llm.engine.round import Round, Verdict
from qspec_llm.engine.sampling import SamplingRules
from qspec_llm.engine.scheduler import Scheduler
from qspec_llm.engine.sequence import Sequence
from qspec_llm.engine.speculation.draft import common_prefix
from qspec_llm.engine.speculation.loading import open_models, open_speculator
from qspec_llm.engine.speculation.lookup import DraftFunction
from qspec_llm.engine.speculation.proposer import Drafter
from qspec_llm.models import build_program
from qspec_llm.text.tokenizer import PromptTooLong, Tokenizer

if TYPE_CHECKING:
    from qspec_llm.engine.disk_cache import DiskCache


class Engine:
    """Serves one thread at a time, except for `check`, `stats` and `fingerprint`."""

    disk: "DiskCache | None" = None

    def __init__(
        self,
        backend: Backend,
        options: EngineOptions,
        tokenizer: Tokenizer | None = None,
        drafters: Iterable[Drafter] = (),
        *,
        proposer: DraftFunction | None = None,
        cache: KVCacheManager | None = None,
        fingerprint: Callable[[], str] = str,
    ) -> None:
        """Allocates the KV caches, unless the model's `cache` and the drafters' exist already."""
        self.backend, self.options, self.tokenizer = backend, options, tokenizer
        self.drafters, self._fingerprint = list(drafters), fingerprint
        self.speculator = open_speculator(options, backend, self.drafters, proposer)
        if cache is None:
            size, *others = size_caches(backend, [d.backend for d in self.drafters], options)
            cache = KVCacheManager(backend, size, options)
            for drafter, own in zip(self.drafters, others, strict=True):
                drafter.allocate_cache(own)
        self.cache, self.kv_cache_tokens = cache, cache.tokens
        self.scheduler = Scheduler(cache, options, self.speculator.release)
        self.bits = PRECISIONS[options.precision]
        self.max_model_len = options.max_model_len or backend.program.max_positions
        if options.kv_cache_tokens is None:
            self.max_model_len = min(self.max_model_len, cache.size.longest)
        self._rules = SamplingRules(backend.program.vocab, tokenizer)
        self._generations: dict[Sequence, Generation] = {}
        self._request_ids = itertools.count()
        self._totals = Counter(dict.fromkeys(Stats.__annotations__, 0))

    @classmethod
    def load(
        cls,
        model: ModelAssets,
        options: EngineOptions,
        draft_model: ModelAssets | None = None,
        proposer: DraftFunction | None = None,
    ) -> Self:
        program = build_program(model.config, options.max_model_len)
        program = program.with_cache_bits(options.cache_bits)
        longest = options.max_model_len or program.max_positions
        tokenizer = Tokenizer(model.text, longest) if model.text else None
        disk = None
        if options.disk_cache_gb:
            from qspec_llm.engine.disk_cache import DiskCache  # Most runs start without it.

            disk = DiskCache(options, model, draft_model)
        backend, drafters = open_models(model, program, options, draft_model)
        known_as = deferred_fingerprint(model, options, backend)
        engine = cls(backend, options, tokenizer, drafters, proposer=proposer, fingerprint=known_as)
        if disk:
            disk.attach(engine.fingerprint, backend, engine.cache, drafters)
            engine.disk = disk
            weakref.finalize(engine, disk.close)  # This also finishes the writes at exit.
        return engine

    def close(self) -> None:
        """Lets go of the weights and caches, even while a traceback holds the engine."""
        if self.disk:
            self.disk.close()
        vars(self).clear()

    def reset_prefix_cache(self) -> None:
        self.cache.reset_prefix_cache()
        for drafter in self.drafters:
            drafter.reset_prefix_cache()

    @property
    def fingerprint(self) -> str:
        return self._fingerprint()

    @property
    def busy(self) -> bool:
        return bool(self._generations)

    def check(self, prompt: list[int], params: SamplingParams) -> int:
        """Refuses a request that cannot run. Returns the most tokens that it may reach."""
        length, last_id = len(prompt), self.backend.program.vocab - 1
        if not length:
            raise InputError("the prompt is empty")
        if length + (params.max_tokens != 0) > self.max_model_len:
            raise PromptTooLong(
                f"the prompt has {length} tokens, which leaves no room for an answer within "
                f"max_model_len ({self.max_model_len})"
            )
        # The last token of an answer is never written to the cache.
        fitting = self.cache.size.longest + 1
        wanted = max(fitting - length, 1) if params.max_tokens is None else params.max_tokens
        max_length = min(length + wanted, self.max_model_len)
        if max(max_length, length + 1) > fitting:
            raise PromptTooLong(
                f"the request needs {max_length} tokens ({length} in the prompt), but the KV cache "
                f"holds {fitting - 1}; lower max_tokens or raise kv_cache_tokens"
            )
        for token in prompt:
            if type(token) is not int or not 0 <= token <= last_id:
                checks.integer("a prompt token id", token, 0, last_id)
        if params.stop_token_ids:
            checks.integer("a stop token id", max(params.stop_token_ids), 0, last_id)
        self._rules.biases(params)
        if params.stop and self.tokenizer is None:
            raise InputError("stop strings need a model with a tokenizer")
        return max_length

    def add(
        self,
        prompt: Iterable[int],
        params: SamplingParams,
        constraint: Callable[[], Constraint] | None = None,
        begun: Mapping[int, list[int]] | None = None,
        *,
        group: Hashable = None,
        cache_salt: str = "",
    ) -> RequestOutput:
        """Queues a request. The result fills up as `step` is called.

        `begun` holds, by choice, the tokens that another engine has made for the same seeded
        request. They are in the result at once, without log-probabilities, and in no delta.

        The requests of one `group`, such as the prompts of one HTTP request, count as one when the
        engine is shared out. Cached prefixes are shared only under the same `cache_salt`.
        """
        ids = list(prompt)
        max_length = self.check(ids, params)
        request = RequestOutput(next(self._request_ids), list(map(int, ids)), [])
        seed = secrets.randbits(64) if params.seed is None else params.seed
        constraints = [constraint() if constraint else None for _ in range(params.n)]
        for index, state in enumerate(constraints):
            generation = Generation(request, params, seed, max_length, self._rules, state)
            generation.overflow = self._overflow(params, max_length)
            # The tuple keeps a caller's group apart from every request id.
            generation.sequence.group = request.request_id if group is None else (group,)
            generation.sequence.cache_salt = salt_key(cache_salt)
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
        """Runs one round. Returns a delta for each sequence that gained tokens or ended."""
        round = Round(self.scheduler.schedule(), self.speculator.planner.costs)
        if not round.counts:
            return []
        if self.speculator.enabled:
            self.speculator.propose(round, self.cache)
        self._verify(round)
        deltas = self._commit(round)
        for sequence, seconds in self.speculator.accept(round).items():
            deltas[sequence].saved_seconds = seconds
        for sequence, delta in deltas.items():
            if delta.finish_reason:
                self.speculator.planner.record_answer(sequence)
                self._remove(sequence)
        return list(deltas.values())

    def stats(self) -> Stats:
        scheduler = self.scheduler
        return Stats(
            self._totals,
            preemptions=scheduler.preemptions,
            cached_tokens=scheduler.cached_tokens,
            kv_tokens_in_use=self.cache.tokens_in_use,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
        )

    def _overflow(self, params: SamplingParams, max_length: int) -> str | None:
        """Returns the error for an answer that the cache would stop short of `max_model_len`."""
        if params.max_tokens is not None or max_length == self.max_model_len:
            return None
        return (
            f"the answer outgrew the KV cache, which holds {self.cache.size.longest} tokens where "
            f"max_model_len is {self.max_model_len}; raise kv_cache_tokens or set max_tokens"
        )

    def _verify(self, round: Round) -> None:
        """Runs one pass from each `num_computed_tokens` on, which overwrites every draft's KV."""
        segments = []
        for sequence, count in round.counts.items():
            draft, params = round.drafts.get(sequence), self._generations[sequence].params
            segment = sequence.segment(count, draft.tokens if draft else [])
            segments.append(sequence.committing(segment, count))
            if params.logprobs is not None:
                segment.logprobs = params.logprobs
            if params.prompt_logprobs is not None:
                segment.prompt_logprobs = params.prompt_logprobs
            self.speculator.prepare(round, sequence, segment)
        result = self.backend.run(segments, self.bits)
        # A decoding round that looked for no drafts must cost the host nothing.
        prefills = (s.num_computed_tokens < s.prompt_length for s in round.counts)
        if round.drafts or (self.speculator.enabled and any(prefills)):
            round.record(self.speculator.planner.verifier, segments, result)
        hidden_states = iter(result.hidden_states)
        for segment, sequence, choices in zip(
            segments, round.counts, result.split(segments), strict=True
        ):
            scores, choices = choices[: len(segment.targets)], choices[len(segment.targets) :]
            hidden = next(hidden_states) if segment.output_hidden_states else None
            round.verdicts[sequence] = Verdict(scores, choices, segment.start, hidden)

    def _commit(self, round: Round) -> dict[Sequence, Piece]:
        deltas = {}
        for sequence, count in round.counts.items():
            scores, _, start, hidden_states = round.verdicts[sequence]
            if hidden_states is not None:
                final = hidden_states[:, -self.backend.program.hidden_size :]
                self._generations[sequence].take_hidden_states(start, final)
            if scores:
                self._generations[sequence].score_prompt(scores)
            if start < sequence.prompt_length:
                self._totals["prefilled_tokens"] += min(count, sequence.prompt_length - start)
            if count < sequence.pending:
                self.cache.advance(sequence, sequence.num_computed_tokens + count)
            elif not (
                isinstance(sequence, ChoiceSequence)
                and sequence.start_next_choice(self.cache, self.scheduler)
            ):
                deltas[sequence] = self._extend(round, sequence)
        self._totals["rounds"] += 1
        return deltas

    def _extend(self, round: Round, sequence: Sequence) -> Piece:
        """Adds the drafts up to the first that the verifier did not choose, then its own token."""
        generation, totals = self._generations[sequence], self._totals
        known, output = len(sequence.tokens), generation.output
        draft, choices = round.drafts.get(sequence), round.verdicts[sequence].choices
        drafted = draft.tokens if draft else []
        sources: list[Source] = ["verifier"]
        if draft and drafted:
            sources[:0] = draft.sources[: common_prefix(drafted, [c.token for c in choices])]
        delta = generation.extend(zip(choices, sources, strict=False), round.errors.get(sequence))
        accepted = min(len(sources) - 1, len(delta.token_ids))  # An end may come among the drafts.
        self.cache.advance(sequence, known + accepted)

        totals["generated_tokens"] += len(delta.token_ids)
        if drafted:
            output.drafted += len(drafted)
            output.accepted += accepted
            totals.update(drafted=len(drafted), accepted=accepted, drafted_verifications=1)
        if known > sequence.prompt_length:
            totals["verifications"] += 1
            if output.rounds is not None:
                label = self.speculator.label(round, [draft] if draft else [])
                output.rounds.append(DraftRound(label, drafted, accepted))
        elif output.index == 0:
            totals["prompt_tokens"] += len(generation.request.prompt_token_ids)
            generation.request.num_cached_tokens = sequence.cached_tokens or 0
        return delta

    def _remove(self, sequence: Sequence) -> None:
        del self._generations[sequence]
        self.scheduler.remove(sequence)
