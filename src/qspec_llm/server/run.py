"""Runs the application under uvicorn, from start to graceful stop."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from qspec_llm.core.errors import InputError
from qspec_llm.server.app import build_app
from qspec_llm.server.engine_host import SWITCH_SECONDS
from qspec_llm.server.options import ServerOptions
from qspec_llm.server.pool import ModelPool

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 75
"""Clients and proxies keep a connection for less, so they never reuse a closed one."""
HEADER_SECONDS = KEEP_ALIVE_SECONDS
"""The time to send a request's headers. A client may open a connection long before it uses it."""
FLUSH_SECONDS = 2
"""The time that the errors which end the last streams get to reach their readers."""


def bind(host: str, port: int) -> socket.socket:
    """Takes the port, but accepts no connection yet."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {host} port {port}: {error}") from None
    return listener


def url_of(listener: socket.socket) -> str:
    address, port, *_ = listener.getsockname()
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


class _Connection(H11Protocol):
    """uvicorn times a connection only from an answer to the next byte, and never its headers."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch(True)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._watch(self._between_requests)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._watch(False)

    @property
    def _between_requests(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _watch(self, waiting: bool) -> None:
        """More bytes do not start the time again, or a trickle would hold the connection."""
        if waiting and self._timer is None:
            self._timer = self.loop.call_later(HEADER_SECONDS, self.transport.close)
        elif self._timer and not waiting:
            self._timer.cancel()
            self._timer = None


class _Server(uvicorn.Server):
    def __init__(self, pool: ModelPool, api_keys: Sequence[str], options: ServerOptions) -> None:
        app = build_app(pool, api_keys, options.allowed_origins)
        config = uvicorn.Config(
            app,
            http=_Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=options.shutdown_timeout + 2 * FLUSH_SECONDS,
        )
        super().__init__(config)
        self._pool, self._uploads, self._grace = pool, app.state.uploads, options.shutdown_timeout

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            log.info("Serving %s at %s", self._pool.catalog.label, url_of(listener))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("Stopping: requests in progress have %g s to finish", self._grace)
        later = asyncio.get_running_loop().call_later
        later(min(self._grace, FLUSH_SECONDS), self._uploads.refuse_all)
        later(self._grace, self._pool.refuse_all)
        later(self._grace + FLUSH_SECONDS, self._hang_up)
        await super().shutdown(sockets)

    def _hang_up(self) -> None:
        """Requests then end as if their clients had left. Cancelled, each would log a traceback."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def run_server(
    open_pool: Callable[[], ModelPool],
    listener: socket.socket,
    api_keys: Sequence[str],
    options: ServerOptions,
) -> None:
    """Returns after SIGTERM or Ctrl-C, once the requests in progress have ended."""

    def starting(server: _Server) -> None:
        # uvicorn raises the signal again when it is done, which would turn status 0 into 130.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        tune_interpreter()

    asyncio.run(_serve(open_pool, listener, api_keys, options, starting))


@contextmanager
def server_thread(
    open_pool: Callable[[], ModelPool],
    listener: socket.socket,
    api_keys: Sequence[str],
    options: ServerOptions,
) -> Iterator[None]:
    """Serves from another thread until the block ends, and leaves the signals to the caller."""
    made = Future[_Server]()
    listener.listen()  # A client may connect before that thread accepts.
    with ThreadPoolExecutor(1, "server") as thread:
        serving = thread.submit(
            asyncio.run, _serve(open_pool, listener, api_keys, options, made.set_result)
        )
        either: list[Future[Any]] = [made, serving]
        try:
            wait(either, return_when=FIRST_COMPLETED)
            if not made.done():
                serving.result()
            yield
        finally:
            made.add_done_callback(lambda _: setattr(made.result(), "should_exit", True))
        serving.result()


def tune_interpreter() -> None:
    """Call it once in a process that is about to serve."""
    gc.freeze()  # Or each full collection walks all that was imported, and stalls a round.
    sys.setswitchinterval(SWITCH_SECONDS)


async def _serve(
    open_pool: Callable[[], ModelPool],
    listener: socket.socket,
    api_keys: Sequence[str],
    options: ServerOptions,
    starting: Callable[[_Server], object],
) -> None:
    with closing(open_pool()) as pool:
        starting(server := _Server(pool, api_keys, options))
        await server.serve([listener])
