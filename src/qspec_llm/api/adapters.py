"""The two ways to use an engine's thread: from threads that block, and from an event loop."""

import itertools
import queue
import sys
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Sequence
from contextlib import aclosing, closing

from qspec_llm.api.engine_thread import Dispatch, EngineEvent, EngineThread, News, Submission
from qspec_llm.api.prepare import EngineRequest
from qspec_llm.api.progress import ProgressBar
from qspec_llm.core.errors import QSpecError
from qspec_llm.core.results import Piece, RequestOutput, Stats
from qspec_llm.engine.loop import Engine

WAKE_SECONDS = 0.1
"""A signal that another thread caught does not end a wait, so a caller wakes this often."""
BATCHES_AHEAD = 2
"""How many batches of a lazy source are prepared: the one that runs, and the next."""


class EngineAdapter:
    """Owns an engine's thread, which ends with `close`, with this object, or at exit."""

    def __init__(self, engine: Engine) -> None:
        self.thread = EngineThread(engine)
        self._ahead = BATCHES_AHEAD * engine.options.max_num_seqs
        self._stop = weakref.finalize(self, self.thread.stop)

    def stats(self) -> Stats:
        return self.thread.stats()

    @property
    def closed(self) -> bool:
        return not self._stop.alive

    def close(self) -> bool:
        """Returns whether this call was the one that closed it."""
        if was_open := self._stop.detach() is not None:
            self.thread.stop()
        return was_open


class BlockingEngine(EngineAdapter):
    """An exception in a call, or closing its generator, cancels the call's requests."""

    def complete(
        self, requests: Sequence[EngineRequest], progress: ProgressBar
    ) -> list[RequestOutput]:
        results = {}
        with closing(self._run(requests, len(requests), watch=progress.count)) as events:
            for event in events:
                if event:
                    results[event.position] = event.result
                progress.show()
        return [results[position] for position in range(len(requests))]

    def as_completed(
        self, requests: Iterable[EngineRequest]
    ) -> Generator[EngineEvent | None, None, None]:
        """Yields each request's last delta, and None after each WAKE_SECONDS without one.

        `requests` is read on the caller's thread, only a little ahead of the engine.
        """
        return self._run(requests, self._ahead)

    def in_order(
        self, requests: Iterable[EngineRequest]
    ) -> Generator[list[RequestOutput], None, None]:
        """Like `as_completed`, but yields the results that are next in order, which may be none."""
        early, position = dict[int, RequestOutput](), 0
        with closing(self.as_completed(requests)) as events:
            for event in events:
                if event:
                    early[event.position] = event.result
                ready = []
                while position in early:
                    ready.append(early.pop(position))
                    position += 1
                yield ready

    def stream(self, request: EngineRequest) -> Generator[Piece, None, None]:
        with closing(self._run([request], streams=True)) as events:
            for event in filter(None, events):
                yield _streamed(event)

    def _run(
        self,
        requests: Iterable[EngineRequest],
        ahead: int = sys.maxsize,
        streams: bool = False,
        watch: Callable[[Piece], object] | None = None,
    ) -> Generator[EngineEvent | None, None, None]:
        inbox = queue.SimpleQueue[News]()
        submission = Submission(inbox.put, streams=streams, lockstep=streams, watch=watch)
        source, unfinished = iter(requests), 0
        try:
            while (fresh := list(itertools.islice(source, ahead - unfinished))) or unfinished:
                unfinished += len(fresh)
                submission.queued += fresh
                if fresh or inbox.empty():
                    self.thread.submit(submission)
                try:
                    news = inbox.get(timeout=WAKE_SECONDS)
                except queue.Empty:
                    news = None
                if isinstance(news, BaseException):
                    raise news
                unfinished -= bool(news and news.last)
                yield news
        finally:
            if unfinished:
                self.thread.cancel(submission, wait=True)


class AsyncEngine(EngineAdapter):
    """Cancelling a task, or closing its generator, cancels the call's requests.

    asyncio is imported where it is used, to keep it out of the start-up of callers that block.
    """

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._dispatches = weakref.WeakValueDictionary[object, Dispatch]()
        """The submissions of one event loop share theirs."""

    async def complete(
        self, requests: Sequence[EngineRequest], progress: ProgressBar
    ) -> list[RequestOutput]:
        results = {}
        async with aclosing(self._run(requests, streams=False, watch=progress.count)) as events:
            async for event in events:
                results[event.position] = event.result
                progress.show()
        return [results[position] for position in range(len(requests))]

    async def stream(self, request: EngineRequest) -> AsyncGenerator[Piece, None]:
        async with aclosing(self._run([request], streams=True)) as events:
            async for event in events:
                yield _streamed(event)

    def submit(
        self,
        requests: Iterable[EngineRequest],
        receive: Callable[[News], object],
        streams: bool = True,
        watch: Callable[[Piece], object] | None = None,
    ) -> Submission:
        """Starts the requests. `receive` is called on the running loop."""
        import asyncio

        from qspec_llm.api.loop_dispatch import LoopDispatch

        loop = asyncio.get_running_loop()
        dispatch = self._dispatches.setdefault(loop, LoopDispatch(loop))
        submission = Submission(receive, deque(requests), dispatch, streams, watch=watch)
        self.thread.submit(submission)
        return submission

    async def _run(
        self,
        requests: Sequence[EngineRequest],
        streams: bool,
        watch: Callable[[Piece], object] | None = None,
    ) -> AsyncGenerator[EngineEvent, None]:
        import asyncio

        inbox, unfinished = asyncio.Queue[News](), len(requests)
        submission = self.submit(requests, inbox.put_nowait, streams, watch)
        try:
            while unfinished:
                if isinstance(news := await inbox.get(), BaseException):
                    raise news
                unfinished -= news.last
                yield news
        finally:
            if unfinished:
                self.thread.cancel(submission)


def _streamed(event: EngineEvent) -> Piece:
    if event.delta.finish_reason == "error":
        raise QSpecError(event.result.error)
    return event.delta
