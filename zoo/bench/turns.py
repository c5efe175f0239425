"""How several processes share one GPU without disturbing each other's timings."""

import fcntl
import gc
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch

_QUIET_CORES = 2
_MIN_CORES_TO_SPLIT = 8


@dataclass
class Turns:
    """Up to `tuners` processes may warm up at once. One that is timing has the GPU to itself.

    The locks are file locks in `folder`, so a process that dies gives up its turn. With no folder
    there is nobody to wait for.
    """

    folder: Path | None = None
    tuners: int = 1
    cores: tuple[int, ...] = ()
    """The CPU cores to share out. The last two are kept for whoever is timing, because an eager
    step is bound by its launches and compilers on the same cores would slow it."""
    _waited: float = 0.0

    def clock(self) -> float:
        """Seconds that stand still while this process waits for its turn."""
        return time.perf_counter() - self._waited

    def step_aside(self) -> None:
        """Leave the quiet cores. Compilers that this process starts inherit that."""
        self._run_on(self.cores[:-_QUIET_CORES])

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
            fcntl.flock(held.enter_context(self._open("gpu")), fcntl.LOCK_SH)
            self._waited += time.perf_counter() - asked
            yield

    @contextmanager
    def timing(self) -> Iterator[None]:
        if self.folder is None:
            yield
            return
        with _old_objects_frozen(), self._open("gpu") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._run_on(self.cores[-_QUIET_CORES:])
            try:
                yield
            finally:
                self.step_aside()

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

    def _run_on(self, cores: tuple[int, ...]) -> None:
        if len(self.cores) >= _MIN_CORES_TO_SPLIT:
            for thread in os.listdir("/proc/self/task"):
                with suppress(OSError):
                    os.sched_setaffinity(int(thread), cores)


@contextmanager
def _old_objects_frozen() -> Iterator[None]:
    """A full collection takes most of a second with torch loaded, and a turn makes several."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
