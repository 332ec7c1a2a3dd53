"""The quantizer's threads, whose number changes no bit of its result.

BLAS cuts a product by its own number of threads, and rounds each cut differently. So it is held to
one, and the quantizer cuts its work into tasks by the model's shapes alone.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from threadpoolctl import threadpool_limits

from qspec_llm.core import machine

P = ParamSpec("P")
T = TypeVar("T")


class CallersThread(Executor):
    """Runs each task at once. A task uses it for its own parts, which could wait for ever."""

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future = Future[T]()
        future.set_result(fn(*args, **kwargs))
        return future


@contextmanager
def open_workers(threads: int | None = None) -> Iterator[Executor]:
    """Tasks start in the order of their submission, so one may wait for an earlier one."""
    with threadpool_limits(1, user_api="blas"):
        pool = ThreadPoolExecutor(threads or machine.usable_cores(), "quantizer")
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)
