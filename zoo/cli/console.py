"""The commands' messages."""

import logging
import os
import shlex
import subprocess
import sys


class _Console(logging.Handler):
    """Writes to whatever `sys.stderr` is at the time, around any progress bar.

    Data may be read several times, as by each fold, so a message is not shown twice in a row.
    """

    last: str | None = None

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        if (message := self.format(record)) != _Console.last:
            tqdm.write(message, file=sys.stderr)
        _Console.last = message


def show_messages() -> None:
    logger = logging.getLogger("zoo")
    if not logger.handlers:
        logger.addHandler(_Console())
    _Console.last = None
    logger.setLevel(logging.INFO)
    for stream in (sys.stdout, sys.stderr):
        # A path need not be UTF-8, and a terminal need not have every character.
        if getattr(stream, "errors", None) != "backslashreplace" and hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")


def announce(command: str) -> None:
    """Show a sign of life before the seconds that importing torch takes."""
    first = all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"))
    if first and "torch" not in sys.modules:
        print(f"zoo {command}: starting", file=sys.stderr, flush=True)


def for_shell(path: object) -> str:
    """`path` as a word of a command to paste."""
    return (
        subprocess.list2cmdline([str(path)]) if sys.platform == "win32" else shlex.quote(str(path))
    )


def version() -> str:
    from importlib import metadata

    try:
        return f"fusezoo {metadata.version('fusezoo')}"
    except metadata.PackageNotFoundError:
        return "fusezoo, from a checkout that is not installed"
