"""The one loop that steps an engine, on a thread of its own. `adapters.py` has its callers.

Python raises KeyboardInterrupt in the main thread, between any two of its instructions. A caller
only posts an order and waits for news, each one call into C, so an interrupt can land neither
inside a step nor on a held lock.
"""

import logging
import os
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from qspec_llm.api.prepare import EngineRequest
from qspec_llm.core.errors import QSpecError
from qspec_llm.core.results import Piece, RequestOutput, Stats
from qspec_llm.engine.loop import Engine

log = logging.getLogger(__name__)

CLOSED = "the model has been closed; open it again to go on"


class EngineEvent(NamedTuple):
    """An output delta with its choice's totals at that step, since `result` goes on changing."""

    position: int
    """The place of the request in its submission."""
    result: RequestOutput
    delta: Piece
    last: bool
    """Whether it ends the request's last choice."""
    drafted: int
    accepted: int
    predicted: tuple[int, int]
    time: float
    """The step ended at this time, by `time.perf_counter`."""


News = EngineEvent | BaseException
"""An error ends all the requests of a submission."""
StepNews = list[tuple["Submission", News]]
Dispatch = Callable[[StepNews], object]


def deliver(news: StepNews) -> None:
    for submission, item in news:
        submission.receive(item)


@dataclass(eq=False)
class Submission:
    """The requests of one call, which take one fair share of the engine between them."""

    receive: Callable[[News], object]
    queued: deque[EngineRequest] = field(default_factory=deque)
    """The requests that the engine does not have yet. Add to it, and then submit again."""
    dispatch: Dispatch = deliver
    """Has a step's news delivered on the thread where `receive` must run."""
    streams: bool = False
    """Whether it receives every delta, or only each request's last."""
    lockstep: bool = False
    """Whether each submit asks for one delta only, so that an unread stream costs nothing."""
    watch: Callable[[Piece], object] | None = None
    """Sees every output delta, on the engine's thread."""

    # The rest belongs to the engine's thread.
    live: dict[int, RequestOutput] = field(default_factory=dict)
    admitted: int = 0
    sequences: int = 0
    ended: bool = False


@dataclass(slots=True)
class _LiveRequest:
    submission: Submission
    position: int
    unfinished: int


class EngineThread:
    """Batches the submissions of all threads together. It sleeps while none asks for a step."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.step_failed = False
        self._stopping = False
        self._live: dict[int, _LiveRequest] = {}
        self._submissions: dict[Submission, bool] = {}
        """Each unfinished submission, and whether it asks for a step."""
        self._news = defaultdict[Dispatch, StepNews](list)
        self._starting = threading.Lock()
        # A fork waits for the step in progress, so that the child's engine is whole. It takes the
        # turnstile first, or the thread would begin the next step before the fork could wake.
        self._stepping, self._turnstile = threading.RLock(), threading.RLock()
        for lock in (self._stepping, self._turnstile):
            os.register_at_fork(
                before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
            )
        self._start()

    def submit(self, submission: Submission) -> None:
        if threading.current_thread() is self._thread:
            raise QSpecError("a function that the engine runs cannot call the same model")
        if not self._post(partial(self._resume, submission)):
            raise QSpecError(CLOSED)

    def cancel(self, submission: Submission, *, wait: bool = False) -> None:
        done = queue.SimpleQueue[None]()
        self._post(partial(self._end, submission))
        # The garbage collector may close a stream at any point, even inside a step.
        wait &= threading.current_thread() is not self._thread
        if wait and self._post(partial(done.put, None)):
            done.get()

    def stats(self) -> Stats:
        self._check_for_fork()
        stats = self._engine.stats()
        for submission in list(self._submissions):
            stats["waiting"] += sum(request.params.n for request in list(submission.queued))
        return stats

    def stop(self) -> None:
        """Fails what is unfinished, and returns after the step that is in progress."""
        self._stopping = True
        self._orders.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _start(self) -> None:
        self._orders = queue.SimpleQueue[Callable[[], object] | None]()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()
        self._process = os.getpid()

    def _post(self, order: Callable[[], object]) -> bool:
        """Returns whether the order is sure to be carried out."""
        self._check_for_fork()
        self._orders.put(order)
        return not self._stopping

    def _check_for_fork(self) -> None:
        """A forked child inherits no thread, and must not go on with its parent's requests."""
        if self._process != os.getpid() and not self._stopping:
            with self._starting:
                if self._process != os.getpid():
                    self._end_all(QSpecError("the request belongs to the parent of this process"))
                    self._send_news()
                    self._start()

    # Everything below runs on the engine's thread.

    def _run(self) -> None:
        while self._advance():
            pass

    def _advance(self) -> bool:
        """Carries out the next order, or else steps. Returns False when it is time to stop."""
        due = self._orders.empty() and any(self._submissions.values())
        action = self._step if due else self._orders.get()
        with self._turnstile:
            pass
        with self._stepping:
            try:
                if action is None:
                    self._end_all(QSpecError(CLOSED))
                else:
                    action()
            except BaseException as error:
                self.step_failed = True
                self._end_all(error)
            self._send_news()
        return action is not None

    def _send_news(self) -> None:
        """Wakes each event loop at most once a step. Its work then overlaps the next pass."""
        while self._news:
            dispatch, news = self._news.popitem()
            try:
                dispatch(news)
            except RuntimeError:  # The event loop is closed, so nobody is listening.
                for submission, _ in news:
                    self._end(submission)

    def _resume(self, submission: Submission) -> None:
        if not submission.ended:
            self._submissions[submission] = True
            self._admit(submission)

    def _admit(self, submission: Submission) -> None:
        """Keeps the engine supplied a batch at a time, so that a large call holds up no step."""
        try:
            # One more than can run, so that a sequence that ends is replaced at once.
            while submission.queued and submission.sequences <= self._engine.options.max_num_seqs:
                prompt, params, constraint, begun, salt = submission.queued.popleft()
                result = self._engine.add(
                    prompt, params, constraint, begun, group=submission, cache_salt=salt or ""
                )
                if count := sum(not output.finish_reason for output in result.outputs):
                    submission.live[result.request_id] = result
                    submission.sequences += count
                    live = _LiveRequest(submission, submission.admitted, count)
                    self._live[result.request_id] = live
                submission.admitted += 1
        except Exception as error:
            self._end(submission, error)
        if not submission.live:
            self._submissions.pop(submission, None)

    def _step(self) -> None:
        freed: dict[Submission, None] = {}
        failed: dict[Submission, Exception] = {}
        deltas, now = self._engine.step(), time.perf_counter()
        for delta in deltas:
            live = self._live[delta.request_id]
            submission = live.submission
            result = submission.live[delta.request_id]
            if delta.finish_reason:
                freed[submission] = None
                submission.sequences -= 1
                live.unfinished -= 1
            if last := not live.unfinished:
                del self._live[delta.request_id], submission.live[delta.request_id]
            if submission.watch:
                submission.watch(delta)
            if result.failure is not None:
                failed[submission] = result.failure
            elif last or submission.streams:
                output = result.outputs[delta.index]
                predicted = output.accepted_prediction_tokens, output.rejected_prediction_tokens
                totals = output.drafted, output.accepted, predicted
                event = EngineEvent(live.position, result, delta, last, *totals, now)
                self._news[submission.dispatch].append((submission, event))
                self._submissions[submission] = not submission.lockstep
        for submission, failure in failed.items():
            self._end(submission, failure)
        for submission in freed:
            self._admit(submission)

    def _end(self, submission: Submission, error: BaseException | None = None) -> None:
        results, submission.live, submission.ended = submission.live, {}, True
        submission.queued.clear()
        self._submissions.pop(submission, None)
        for request_id in results:
            del self._live[request_id]
        if error is not None:
            self._news[submission.dispatch].append((submission, error))
        try:
            self._engine.cancel(*results.values())
        except Exception:  # A step that failed may have left any state behind.
            log.exception("A request could not be cancelled")

    def _end_all(self, error: BaseException) -> None:
        for submission in list(self._submissions):
            self._end(submission, error)
