"""How several processes share one GPU without disturbing each other's timings."""

import fcntl
import gc
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch


@dataclass
class Turns:
    """Processes prepare side by side, then time one by one while all the others stand still.

    Even a process that only compiles disturbs a timing: it loads kernels onto the GPU, and slows
    the launches of an eager step. Up to `tuners` processes may autotune at once.

    The locks are file locks in `folder`, so a process that dies gives up its turn. With no folder
    there is nobody to wait for.
    """

    folder: Path | None = None
    tuners: int = 1
    _waited: float = 0.0
    _machine: IO[str] | None = None

    def clock(self) -> float:
        """Seconds that stand still while this process waits for its turn."""
        return time.perf_counter() - self._waited

    @contextmanager
    def working(self) -> Iterator[None]:
        """Goes around all of a process's work, and keeps the others from timing meanwhile."""
        with self._open("machine") as self._machine:
            fcntl.flock(self._machine, fcntl.LOCK_SH)
            yield

    @contextmanager
    def tuning(self) -> Iterator[None]:
        if self.folder is None:
            yield
            return
        with _old_objects_frozen(), ExitStack() as held:
            asked = time.perf_counter()
            seats = [held.enter_context(self._open(f"tuner{i}")) for i in range(self.tuners)]
            while not any(_try_lock(seat) for seat in seats):
                time.sleep(0.02)
            self._waited += time.perf_counter() - asked
            yield

    @contextmanager
    def timing(self) -> Iterator[None]:
        if self._machine is None:
            yield
            return
        with _old_objects_frozen(), self._open("queue") as queue:
            fcntl.flock(queue, fcntl.LOCK_SH)
            _relock(self._machine, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(self._machine, fcntl.LOCK_UN)
                # Going back to work now would hold up everyone who is still in the queue.
                _relock(queue, fcntl.LOCK_EX)
                fcntl.flock(queue, fcntl.LOCK_UN)
                fcntl.flock(self._machine, fcntl.LOCK_SH)

    @contextmanager
    def tuning_once_compiled(self) -> Iterator[None]:
        """Like `tuning`, but the turn starts only when `torch.compile` has finished."""
        from torch._dynamo import callback_handler
        from torch._dynamo.callback import CallbackTrigger

        def on_start(event: Any) -> None:
            if event.callback_trigger != CallbackTrigger.TRITON_AUTOTUNING:
                turn.close()

        def on_end(event: Any) -> None:
            if event.callback_trigger != CallbackTrigger.TRITON_AUTOTUNING:
                turn.enter_context(self.tuning())

        # Backward is compiled with forward, or the process would queue between the two.
        both_at_once = torch._functorch.config.patch(force_non_lazy_backward_lowering=True)
        with both_at_once, ExitStack() as turn:
            callback_handler.register_start_callback(on_start)
            callback_handler.register_end_callback(on_end)
            try:
                yield
            finally:
                callback_handler.remove_start_callback(on_start)
                callback_handler.remove_end_callback(on_end)

    @contextmanager
    def _open(self, name: str) -> Iterator[IO[str]]:
        assert self.folder is not None
        with (self.folder / name).open("a") as file:
            try:
                yield file
            finally:
                # Closing is not enough: a forked compiler could still hold the descriptor.
                fcntl.flock(file, fcntl.LOCK_UN)


@contextmanager
def _old_objects_frozen() -> Iterator[None]:
    """A full collection takes most of a second with torch loaded, and a turn makes several."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _relock(file: IO[str], mode: int) -> None:
    """Let go first, or two holders of a shared lock could each wait for the other."""
    fcntl.flock(file, fcntl.LOCK_UN)
    fcntl.flock(file, mode)


def _try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
