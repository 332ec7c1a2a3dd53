"""A `Host` over one engine in this process: its queue limit, its metrics and its updates."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass, field
from functools import partial

from qspec_llm.api.adapters import AsyncEngine
from qspec_llm.api.engine_thread import EngineEvent, News, Submission
from qspec_llm.api.prepare import EngineRequest, Preparer
from qspec_llm.engine.loop import Engine
from qspec_llm.server.errors import TOO_LONG, ApiError
from qspec_llm.server.host import SHUTTING_DOWN, Job, Update
from qspec_llm.server.metrics import Metrics
from qspec_llm.text.grammar.matcher import Grammars

log = logging.getLogger(__name__)

SWITCH_SECONDS = 0.001
"""The longest that the engine waits for the GIL after a pass. Python's 5 ms is a whole pass."""
MAX_BACKLOG = 4096
"""Updates that wait for a slow reader. Later ones are joined by choice, in a tenth of the room."""


class Backlog:
    """The updates of a job that its reader has yet to take."""

    def __init__(self) -> None:
        self.changed = asyncio.Event()
        self._updates: list[Update] = []
        self._overflow: dict[int, Update] = {}

    def put(self, update: Update) -> None:
        if len(self._updates) < MAX_BACKLOG:
            self._updates.append(update)
        else:
            if earlier := self._overflow.get(update.index):
                update.follow(earlier)
            self._overflow[update.index] = update
        self.changed.set()

    def take(self) -> list[Update]:
        updates = [*self._updates, *self._overflow.values()]
        self._updates, self._overflow = [], {}
        self.changed.clear()
        return updates


@dataclass(eq=False)
class _RunningJob:
    job: Job
    numbers: list[int]
    """The job's prompts that were submitted. Those that ended on another replica were not."""
    unfinished: int
    fingerprint: str
    backlog: Backlog = field(default_factory=Backlog)
    error: ApiError | None = None
    start: float = field(default_factory=time.perf_counter)
    held: dict[int, list[EngineEvent]] = field(default_factory=dict)
    grown: dict[int, float] = field(default_factory=dict)
    """Each choice last grew at this time."""

    def updates(self, event: EngineEvent) -> Iterator[Update]:
        result, first = event.result, self.numbers[event.position] * self.job.params.n
        # Only the first choice scores the prompt, and the others may get ahead of it.
        self.held.setdefault(first, []).append(event)
        scores = result.prompt_logprobs
        if scores is not None and len(scores) < len(result.prompt_token_ids):
            return
        for _, _, delta, _, drafted, accepted, predicted, _ in self.held.pop(first):
            index = first + delta.index
            if index not in self.job.ended:  # One with no tokens to replay ends again.
                stop = result.outputs[delta.index].stop_reason if delta.finish_reason else None
                cached, opening = result.num_cached_tokens, None if index in self.grown else scores
                totals = drafted, accepted, stop, cached, opening, predicted
                yield Update(index, delta, *totals, self.fingerprint)


class EngineHost:
    """Use it on one event loop, and `close` it afterwards."""

    def __init__(
        self,
        engine: Engine,
        grammars: Grammars,
        model: str,
        max_queue: int,
        metrics: Metrics | None = None,
    ) -> None:
        """The hosts of one server share their `metrics`."""
        self._engine, self._preparer = AsyncEngine(engine), Preparer(engine, grammars)
        self._cached_tokens, self._fingerprint = engine.cache.size.longest, engine.fingerprint
        self._all_metrics = metrics or Metrics()
        self._metrics = self._all_metrics.watch(model, self._engine.stats, engine.kv_cache_tokens)
        self._capacity = engine.options.max_num_seqs + max_queue
        self._running: dict[_RunningJob, Submission] = {}
        self._unfinished = 0
        self._down: str | None = None

    async def generate(self, job: Job) -> AsyncGenerator[list[Update], None]:
        self._check_room(job)
        requests = await asyncio.to_thread(self._prepare, job)
        self._check_room(job)
        running = _RunningJob(job, list(requests), job.sequences, self._fingerprint)
        receive = partial(self._receive, running)
        self._running[running] = self._engine.submit(requests.values(), receive)
        self._unfinished += running.unfinished
        try:
            yield []
            # Updates pile up in the backlog while a reader is slow, and the engine goes on.
            while running.unfinished or running.backlog.changed.is_set():
                await running.backlog.changed.wait()
                if updates := running.backlog.take():
                    yield updates
            if running.error:
                raise running.error
        finally:
            self._end(running, None)

    async def check_health(self) -> None:
        if self._down:
            raise ApiError(503, self._down)

    async def metrics(self) -> bytes:
        return self._all_metrics.render()

    def refuse_all(self, reason: str = SHUTTING_DOWN) -> None:
        self._down = self._down or reason
        for running in list(self._running):
            self._end(running, ApiError(503, reason))

    def close(self) -> None:
        self.refuse_all()
        self._engine.close()
        self._all_metrics.retire(self._metrics)

    def _check_room(self, job: Job) -> None:
        if self._down:
            raise ApiError(503, self._down)
        if job.sequences > self._capacity:
            message = f"the request has {job.sequences} choices; the limit is {self._capacity}"
            raise ApiError(400, message, "n")
        if self._unfinished + job.sequences > self._capacity and not job.moved:
            message = f"the queue is full: the server takes {self._capacity} sequences at a time"
            raise ApiError(429, message, code="queue_full")

    def _prepare(self, job: Job) -> dict[int, EngineRequest]:
        """Returns a request for each prompt that has a choice left to run, by its number."""
        settings, requests = self._preparer.settings(job.params), {}
        for number, prompt in enumerate(job.prompts):
            choices = range(first := number * job.params.n, first + job.params.n)
            if not job.ended.issuperset(choices):
                request = self._preparer.request(prompt, settings)
                params = (
                    request.params.with_seed(job.seeds[number]) if job.seeds else request.params
                )
                begun = {at - first: job.begun[at] for at in choices if at in job.begun}
                requests[number] = request._replace(
                    params=params, begun=begun, cache_salt=job.cache_salt
                )
        return requests

    def _error_of(self, job: Job, event: EngineEvent) -> ApiError:
        """Clients retry a 500, so what the request itself brought about is a 400."""
        result, message = event.result, str(event.result.error)
        length = len(result.prompt_token_ids + result.outputs[event.delta.index].token_ids)
        if length > self._cached_tokens:
            return ApiError(400, message, code=TOO_LONG)
        ruled_out = job.params.structured_outputs or job.params.min_tokens
        return ApiError(400 if ruled_out else 500, message)

    def _receive(self, running: _RunningJob, news: News) -> None:
        if not isinstance(news, EngineEvent):
            self._fail(running, news)
        elif news.delta.finish_reason == "error":
            self._end(running, self._error_of(running.job, news))
        elif running.unfinished:
            for update in running.updates(news):
                self._measure(running, update, news)
                running.backlog.put(update)
                if update.delta.finish_reason:
                    self._count_off(running, 1)

    def _fail(self, running: _RunningJob, error: BaseException) -> None:
        if isinstance(error, Exception) and not self._engine.thread.step_failed:
            self._end(running, ApiError.of(error))
        elif not self._down:
            log.error("The engine has died", exc_info=error)
            self.refuse_all("the engine has died")

    def _end(self, running: _RunningJob, error: ApiError | None) -> None:
        if not running.unfinished:
            return
        self._metrics.ended["error" if error else "abort"].inc(running.unfinished)
        self._engine.thread.cancel(self._running[running])
        self._count_off(running, running.unfinished)
        running.error = error
        running.backlog.changed.set()

    def _count_off(self, running: _RunningJob, sequences: int) -> None:
        self._unfinished -= sequences
        running.unfinished -= sequences
        if not running.unfinished:
            del self._running[running]
            if running.job.on_finish:
                running.job.on_finish()

    def _measure(self, running: _RunningJob, update: Update, event: EngineEvent) -> None:
        metrics, index, delta = self._metrics, update.index, update.delta
        prompt_length, now = len(event.result.prompt_token_ids), event.time
        if index in running.grown:
            metrics.between_tokens.observe(now - running.grown[index])
        elif index not in running.job.begun:
            metrics.first_token.observe(now - running.start)
            if delta.index == 0:
                metrics.cache_queries.inc(prompt_length)
                metrics.cache_hits.inc(update.cached_tokens)
        running.grown[index] = now
        if delta.finish_reason:
            metrics.ended[delta.finish_reason].inc()
            metrics.latency.observe(now - running.start)
            metrics.prompt_length.observe(prompt_length)
            metrics.answer_length.observe(len(event.result.outputs[delta.index].token_ids))
