"""Capturing a CUDA graph safely, in a process that has other threads and other graphs."""

import gc
import threading
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from zoo.ops.runtime import side_stream, torch_private


class _CaptureLock:
    """Held during a capture. A thread whose CUDA calls would break one holds a share meanwhile."""

    def __init__(self) -> None:
        self._whole = threading.RLock()
        self._shares = threading.Condition()
        self._sharers: list[int] = []

    def acquire(self, timeout: float | None = None) -> None:
        """After `timeout` seconds it goes on without the lock, or beside the sharers."""
        self._whole.acquire(timeout=timeout or -1)
        try:
            with self._shares:
                self._shares.wait_for(lambda: {*self._sharers} <= {threading.get_ident()}, timeout)
        except BaseException:
            self._whole.release()
            raise

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self._whole.release()

    @contextmanager
    def shared(self) -> Iterator[None]:
        with self._whole, self._shares:
            self._sharers.append(threading.get_ident())
        try:
            yield
        finally:
            with self._shares:
                self._sharers.remove(threading.get_ident())
                self._shares.notify_all()


CAPTURE_LOCK = _CaptureLock()
# torch hands out this many streams of each priority, in turn. Few programs ask for this priority.
_STREAMS, _PRIORITY = 32, -2


# For each block that has paused the garbage collector, whether it ran before the first of them.
_pauses: list[bool] = []
_pausing = threading.Lock()


@contextmanager
def without_collection() -> Iterator[None]:
    """Pause Python's garbage collector until every thread has left such a block."""
    with _pausing:
        _pauses.append(_pauses[0] if _pauses else gc.isenabled())
        gc.disable()
    try:
        yield
    finally:
        with _pausing:
            if _pauses.pop() and not _pauses:
                gc.enable()


@contextmanager
def capturing(graph: torch.cuda.CUDAGraph, pool: Any, stream: torch.cuda.Stream) -> Iterator[None]:
    """Record the block's work into `graph`, and run none of it."""
    with (
        # Collecting some other, dead graph during the capture would invalidate it.
        without_collection(),
        CAPTURE_LOCK,
        # A capture that fails would leave its stream as the current one.
        torch.cuda.stream(torch.cuda.current_stream()),
        # A `DataLoader` pins memory from another thread.
        torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"),
        side_stream.joined(),
    ):
        yield


def is_possible(device: torch.device) -> bool:
    return device.type == "cuda"


def is_under_way(device: torch.device) -> bool:
    """Inside a capture, no other graph can be captured or replayed."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def settings(device: torch.device) -> Hashable:
    """The switches that decide which kernels torch launches, and where."""
    return torch_private.raw_stream(device.index), torch_private.math_switches()


def total_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory


def allocated_memory(device: torch.device) -> int:
    return torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["current"]


_streams: dict[torch.device, list[torch.cuda.Stream]] = {}
_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


def _free_stream(device: torch.device) -> torch.cuda.Stream:
    taken = [session.stream for session in _sessions]
    known = _streams.setdefault(device, [])
    if not known:
        known += [torch.cuda.Stream(device, _PRIORITY) for _ in range(_STREAMS)]
    for stream in known:
        if stream not in taken:
            return stream
    raise torch.OutOfMemoryError("Every stream that could capture has a graph.")


class Session:
    """Graphs that are freed together.

    They have a stream to themselves. cuBLAS's workspace belongs to a stream, and torch frees it
    with any graph that was captured there, though others may still use it.
    """

    def __init__(self, device: torch.device, stream: torch.cuda.Stream | None = None) -> None:
        with CAPTURE_LOCK:
            self.stream = stream or _free_stream(device)
            _sessions.add(self)
        self._pools: dict[Hashable, Any] = {}
        self._graphs: dict[Hashable, list[torch.cuda.CUDAGraph]] = {}
        #: The size of the pools.
        self.bytes = 0

    @contextmanager
    def capturing(self, group: Hashable) -> Iterator[torch.cuda.CUDAGraph]:
        """Like `capturing`, for work that has run before, in the middle of somebody's program.

        The graphs of one `group` share a memory pool, and go if the capture of one fails.
        """
        pool = self._pools.setdefault(group, torch.cuda.graph_pool_handle())
        graph, device = torch.cuda.CUDAGraph(), self.stream.device
        tuning = torch.backends.cudnn.benchmark  # cuDNN still finds what it has tuned.
        torch_private.set_autotuning(False)
        try:
            with torch.cuda.device(device), capturing(graph, pool, self.stream):
                before = torch.cuda.memory_reserved(device)
                yield graph
                self.bytes += torch.cuda.memory_reserved(device) - before
            self._graphs.setdefault(group, []).append(graph)
        except RuntimeError:
            self._graphs.pop(group, None), self._pools.pop(group)
            self._recover(pool)
            raise
        finally:
            torch_private.set_autotuning(tuning)

    def release(self) -> None:
        """Let go of the graphs, once the current stream's replays of them are done."""
        if self._graphs:
            self.stream.wait_stream(torch.cuda.current_stream())
            self.stream.synchronize()
        self._graphs, self._pools, self.bytes = {}, {}, 0

    def _recover(self, pool: Any) -> None:
        """A capture that CUDA has invalidated leaves torch's allocator and generator inside it."""
        device = self.stream.device
        with suppress(RuntimeError):
            torch_private.leave_pool(device.index, pool)
        with torch.cuda.device(device), capturing(torch.cuda.CUDAGraph(), None, self.stream):
            torch.zeros(1, device=device)
