"""Threads that work a few batches ahead of the step."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_Calls = SimpleQueue[tuple[Future[Any], Callable[[], Any]]]

BATCHES_AHEAD = 2


class Lane:
    """Starts calls in order. Unlike an executor's, its threads can't keep a process from ending."""

    def __init__(self, name: str, threads: int = 1) -> None:
        self._queues: list[_Calls] = [SimpleQueue() for _ in range(threads)]
        for calls in self._queues:
            threading.Thread(target=_serve, args=(calls,), name=name, daemon=True).start()

    def submit(self, call: Callable[[], T], thread: int = 0) -> Future[T]:
        future: Future[T] = Future()
        self._queues[thread].put((future, call))
        return future

    def ahead(
        self, calls: Iterable[Callable[[], T]], timeout: float | None = None, threads: int = 0
    ) -> Generator[T, None, None]:
        """The calls' results, from the first `threads` or all of them.

        Raises `TimeoutError` after waiting `timeout` seconds for one.
        """
        pending: deque[Future[T]] = deque()
        threads = threads or len(self._queues)
        try:
            # In turns, so that each thread's memory settles early.
            for index, call in enumerate(calls):
                pending.append(self.submit(call, index % threads))
                if len(pending) >= BATCHES_AHEAD + threads:
                    yield pending.popleft().result(timeout)
            while pending:
                yield pending.popleft().result(timeout)
        finally:
            # The last first, so that no call runs without the ones before it.
            for future in reversed(pending):
                future.cancel()


def _serve(calls: _Calls) -> None:
    while True:
        _run(*calls.get())


def _run(future: Future[T], call: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)


@cache
def lane(name: str, threads: int = 1) -> Lane:
    """The process's one lane of that name."""
    return Lane(name, threads)


def eagerly(items: Generator[T, None, None], depth: int) -> Generator[T, None, None]:
    """The same items. A thread starts to take them now, and stays up to `depth` ahead."""
    thread, take = lane("zoo-eager"), partial(next, items, None)
    pending = deque(thread.submit(take) for _ in range(depth))

    def results() -> Generator[Any, None, None]:
        try:
            yield  # From here on, closing it or dropping it stops the thread.
            while (item := pending.popleft().result()) is not None:
                pending.append(thread.submit(take))
                yield item
        finally:
            for future in reversed(pending):
                future.cancel()
            thread.submit(items.close)

    started = results()
    next(started)
    return started


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lane.cache_clear)
