"""Replace only the files that we wrote, one process at a time."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from zoo.errors import UserError


@contextmanager
def claim(file: Path) -> Iterator[None]:
    """Hold `file` while it is written. A hidden file beside it then keeps its digest.

    No header could tell it from a table of labels, which may well be our own table, corrected.
    """
    mark, lock = (file.with_name(f".{file.name}.{suffix}") for suffix in ("sha256", "lock"))
    held = FileLock(lock)
    try:
        with suppress(NotImplementedError):  # Some network file systems have no locks.
            held.acquire(0)
    except Timeout:
        raise UserError(f"Another process is writing {file}. Choose another out=.") from None
    try:
        if file.exists() and not (mark.is_file() and mark.read_bytes() == _digest(file)):
            raise UserError(
                f"{file} exists, and is not as `zoo predict` left it. "
                "Choose another out=, or remove the file."
            )
        yield
        mark.write_bytes(_digest(file))
    finally:
        with suppress(OSError):  # Windows keeps an open file, and releasing removes it there.
            lock.unlink()
        held.release()


def _digest(file: Path) -> bytes:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest().encode()
