"""Runs an engine on a thread of its own, for callers that block.

Python raises KeyboardInterrupt in the main thread, between any two of its instructions. A caller
here only posts an order and waits for the answer, each one call into C, so an interrupt can land
neither inside a step nor on a held lock.
"""

import contextlib
import os
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from qspec_llm.core.errors import QSpecError
from qspec_llm.core.params import SamplingParams
from qspec_llm.core.results import Piece, RequestOutput
from qspec_llm.core.rows import Constraint
from qspec_llm.engine.loop import Engine

WAKE_SECONDS = 0.1
"""A signal that another thread caught does not end a wait, so the caller looks up this often."""


class Ask(NamedTuple):
    prompt: list[int]
    params: SamplingParams
    constraint: Callable[[], Constraint] | None


class Watcher(Protocol):
    def hear(self, piece: Piece) -> None:
        """On the engine's thread."""

    def show(self) -> None:
        """On the caller's thread, now and then."""


Listeners = dict[int, Callable[[Piece], object]]
"""By request, who is given its pieces."""


@dataclass(eq=False)
class _Order:
    action: Callable[[], object]
    done: Callable[[], bool]
    """The engine steps until this holds."""
    answer: queue.SimpleQueue[BaseException | None] = field(default_factory=queue.SimpleQueue)


class Driver:
    """Calls from several threads are batched together. The engine steps only while one waits."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._listeners: Listeners = {}
        self._starting = threading.Lock()
        self._start()

    def complete(self, asks: Sequence[Ask], watcher: Watcher | None = None) -> list[RequestOutput]:
        engine, listeners = self._engine, self._listeners
        requests, unfinished = list[RequestOutput](), deque[RequestOutput]()

        def add() -> None:
            try:
                for ask in asks:
                    requests.append(engine.add(*ask))
            except Exception:
                engine.cancel(*requests)
                raise
            unfinished.extend(requests)
            if watcher is not None:
                listeners.update((request.request_id, watcher.hear) for request in requests)

        def done() -> bool:
            while unfinished and unfinished[0].finished:
                listeners.pop(unfinished.popleft().request_id, None)
            return not unfinished

        try:
            self._order(add, done, watcher)
        except BaseException:
            self._order(lambda: engine.cancel(*requests))
            raise
        return requests

    def stream(self, ask: Ask) -> Generator[Piece, None, None]:
        engine, listeners = self._engine, self._listeners
        requests, pieces = list[RequestOutput](), deque[Piece]()

        def add() -> None:
            requests.append(engine.add(*ask))
            listeners[requests[0].request_id] = pieces.append

        def cancel() -> None:
            engine.cancel(*requests)
            for request in requests:
                del listeners[request.request_id]

        try:
            self._order(add)
            (request,), unfinished = requests, ask.params.n
            while unfinished:
                if not pieces:
                    self._order(done=lambda: bool(pieces) or request.finished)
                piece = pieces.popleft()
                if piece.finish_reason == "error":
                    raise QSpecError(request.error)
                unfinished -= piece.finish_reason is not None
                yield piece
        finally:
            self._order(cancel)

    def _start(self) -> None:
        self._loop = _Loop(self._engine, self._listeners)
        weakref.finalize(self, self._loop.stop)  # Also at exit, which must not cut a pass short.

    def _order(
        self,
        action: Callable[[], object] = lambda: None,
        done: Callable[[], bool] = lambda: True,
        watcher: Watcher | None = None,
    ) -> None:
        if self._loop.process != os.getpid():  # A forked child inherits no thread.
            with self._starting:
                if self._loop.process != os.getpid():
                    self._start()
        loop, order = self._loop, _Order(action, done)
        loop.orders.put(order)
        # The garbage collector may close a stream at any point, even inside a step.
        if threading.current_thread() is loop.thread:
            return
        while not loop.stopped:
            with contextlib.suppress(queue.Empty):
                if error := order.answer.get(timeout=WAKE_SECONDS):
                    raise error
                return
            if watcher is not None:
                watcher.show()
        if not done():
            raise QSpecError("the engine has stopped, since Python is exiting")


class _Loop:
    """The engine's side. It does not refer to the driver, whose end is what stops it."""

    def __init__(self, engine: Engine, listeners: Listeners) -> None:
        self._engine, self._listeners = engine, listeners
        self._waiting: list[_Order] = []
        self.orders = queue.SimpleQueue[_Order | None]()
        self.process, self.stopped = os.getpid(), False
        self.thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self.thread.start()

    def stop(self) -> None:
        self.orders.put(None)
        if threading.current_thread() is not self.thread:
            self.thread.join()

    def _run(self) -> None:
        while self._advance():
            pass
        self.stopped = True

    def _advance(self) -> bool:
        """Takes the next order, or else steps. False when it is time to stop."""
        if self._waiting and self.orders.empty():
            self._step()
        elif order := self.orders.get():
            try:
                order.action()
                self._waiting.append(order)
            except BaseException as error:
                order.answer.put(error)
        else:
            return False
        for served in [order for order in self._waiting if order.done()]:
            self._waiting.remove(served)
            served.answer.put(None)
        return True

    def _step(self) -> None:
        try:
            for piece in self._engine.step():
                if (listener := self._listeners.get(piece.request_id)) is not None:
                    listener(piece)
        except BaseException as error:
            while self._waiting:
                self._waiting.pop().answer.put(error)
