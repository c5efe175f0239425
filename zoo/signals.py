"""What has training finish its step and save: a signal, or a reader of its output that has gone."""

import errno
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast

# SLURM can send SIGUSR1 ahead of a job's time limit, and a terminal sends SIGHUP as it closes.
# Windows has neither. Data workers outlive all of them.
_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")
STOP_SIGNALS = tuple(number for number in signal.Signals if number.name in _NAMES)
#: SIGPIPE's number. The signal itself is of no use, since any closed socket sends it too.
CLOSED_PIPE = 13

pipe_closed = threading.Event()


@contextmanager
def outliving_readers() -> Iterator[None]:
    """Drop the output that a closed pipe or terminal cannot take. A pipe sets `pipe_closed`."""
    out, err = (cast(TextIO, _Output(stream)) for stream in (sys.stdout, sys.stderr))
    try:
        with redirect_stdout(out), redirect_stderr(err):
            yield
    finally:
        out.flush()
        pipe_closed.clear()


class _Output:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._dropping():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._dropping():
            self._stream.flush()

    @contextmanager
    def _dropping(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            if error.errno == errno.EPIPE:
                pipe_closed.set()
            with open(os.devnull, "w") as nowhere, suppress(OSError):
                os.dup2(nowhere.fileno(), self._stream.fileno())
