"""The fingerprints of many files.

A large set is shared among processes, and its results are kept in the user's cache, so that the
next start need only ask for each file's size and times.
"""

import gc
import logging
import mmap
import multiprocessing
import os
import signal
import sys
import warnings
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np

from zoo.data.identity import among, as_numbers, fingerprint
from zoo.data.images.sources.contents import HEAD, MAX_FILE_BYTES, picture_fingerprint
from zoo.data.randomness import derive
from zoo.ops.runtime.build import cache_folder

log = logging.getLogger(__name__)

_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
# There are more readers than a small machine has cores, since most wait for a disk or a network.
_LARGE, _CHUNK, _READERS = 10_000, 1024, 16


def file_fingerprints(
    folder: str, names: Callable[[slice], Iterable[bytes]], count: int, split: str
) -> np.ndarray:
    """`names` gives the relative paths of some of `count` files.

    An empty or unreadable file is no copy of another: its `split` and path stand for it.
    """
    place = os.fsencode(os.path.join(folder, "")), split.encode()
    if count < _LARGE:
        return _read(*place, names(slice(count)))[1]
    file = cache_folder() / "files" / f"{derive(ascii(folder), split):016x}.npy"
    if not (known := _load(file)).size:
        log.info(
            "Reading a little of each of %s pictures, once, to know them by content.", f"{count:,}"
        )
    found = np.frombuffer(mmap.mmap(-1, 16 * count), np.uint64).reshape(2, count)

    def fill(reader: int) -> None:
        for start in range(reader * _CHUNK, count, _READERS * _CHUNK):
            rows = slice(start, start + _CHUNK)
            found[:, rows] = _look_up(*place, list(names(rows)), known)

    _share(fill)
    stamped = found[:, found[0].argsort()]
    if not np.array_equal(stamped, known):
        _save(file, stamped)
    return found[1].copy()


def _share(fill: Callable[[int], None]) -> None:
    """Threads would take turns at the interpreter's lock, so they serve only where fork can't."""
    left = list(range(_READERS))
    if sys.platform == "linux" and not multiprocessing.current_process().daemon:
        fork = multiprocessing.get_context("fork").Process
        readers = [fork(target=_in_child, args=(fill, i), daemon=True) for i in left]
        with warnings.catch_warnings(action="ignore"), suppress(OSError):  # No lock is shared.
            for reader in readers:
                reader.start()
        for reader in readers:
            if reader.pid:
                reader.join()
        left = [i for i in left if readers[i].exitcode != 0]
    with ThreadPoolExecutor(_READERS) as threads:
        list(threads.map(fill, left))


def _in_child(fill: Callable[[int], None], reader: int) -> None:
    gc.disable()  # The parent's garbage may hold CUDA objects, which a forked process can't free.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    fill(reader)


def _look_up(folder: bytes, split: bytes, paths: list[bytes], known: np.ndarray) -> np.ndarray:
    """`_read`, for only those files whose stamps are not `known`."""
    found = np.zeros((2, len(paths)), np.uint64)
    if known.size:
        stamps = [0] * len(paths)
        for i, path in enumerate(paths):
            try:
                stamps[i] = _stamp(path, os.stat(folder + path))
            except OSError:
                continue
        found[0] = np.array(stamps, np.int64).view(np.uint64)
    held = among(found[0], known[0]) & (found[0] != 0)
    found[1, held] = known[1, np.searchsorted(known[0], found[0, held])]
    found[:, ~held] = _read(folder, split, compress(paths, (~held).tolist()))
    return found


def _read(folder: bytes, split: bytes, paths: Iterable[bytes]) -> np.ndarray:
    """A row of stamps, which are 0 for unreadable files, and a row of fingerprints."""
    stamps, prints = [], []
    for path in paths:
        try:
            file = os.open(folder + path, _FLAGS)
            try:
                stat, head = os.fstat(file), os.read(file, HEAD) or split + path
                size = min(stat.st_size, MAX_FILE_BYTES)
                prints.append(picture_fingerprint(head, size, partial(_read_at, file)))
                stamps.append(_stamp(path, stat))
            finally:
                os.close(file)
        except OSError:
            prints.append(fingerprint(split + path))
            stamps.append(0)
    return np.stack([np.array(stamps, np.int64).view(np.uint64), as_numbers(b"".join(prints))])


def _read_at(file: int, offset: int, count: int) -> bytes:
    if sys.platform == "win32":
        os.lseek(file, offset, os.SEEK_SET)
        return os.read(file, count)
    return os.pread(file, count, offset)


def _stamp(path: bytes, stat: os.stat_result) -> int:
    """A copy can keep a file's size and time of modification, but not its time of change."""
    return hash((zlib.crc32(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


def _load(file: Path) -> np.ndarray:
    try:
        return np.load(file)
    except (OSError, ValueError, EOFError):
        return np.empty((2, 0), np.uint64)


def _save(file: Path, stamped: np.ndarray) -> None:
    with suppress(OSError):  # The next start then reads the files again.
        file.parent.mkdir(parents=True, exist_ok=True)
        np.save(own := file.with_suffix(f".{os.getpid()}.npy"), np.ascontiguousarray(stamped))
        own.replace(file)
