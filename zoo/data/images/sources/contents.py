"""A picture's fingerprint, from as little of its file as tells it from others."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

import numpy as np

from zoo.data.identity import as_numbers, fingerprint

_HEAD, _WINDOW = 4096, 1024
# In these a pixel may change and leave the size, and all the bytes around it, as they were.
_UNCOMPRESSED = (b"BM", b"II", b"MM", b"P")
_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
_CHUNK, _THREADS, _SLOW_SECONDS = 256, 32, 100e-6


def picture_fingerprint(head: bytes, size: int, read: Callable[[int, int], bytes]) -> bytes:
    """Of a compressed picture's size, start, middle and end, and of any other's every byte.

    `read` takes an offset and a count. Checkpoints hold these, so the function may never change.
    """
    if size <= _HEAD:
        return fingerprint(head)
    if head.startswith(_UNCOMPRESSED):
        return fingerprint(read(0, size))
    return fingerprint(
        b"%d %b%b%b" % (size, head, read(size // 2, _WINDOW), read(size - _WINDOW, _WINDOW))
    )


def bytes_fingerprint(data: bytes) -> bytes:
    return picture_fingerprint(data[:_HEAD], len(data), lambda at, count: data[at : at + count])


def member_fingerprint(read: Callable[[int, int], bytes], start: int, size: int) -> bytes:
    """Of the picture that lies at `start` in a larger file."""
    head = read(start, min(size, _HEAD))
    return picture_fingerprint(head, size, lambda at, count: read(start + at, count))


def file_fingerprints(folder: str, paths: Iterable[bytes], split: str, limit: int) -> np.ndarray:
    """An empty or unreadable file is no copy of another: its `split` and path stand for it."""
    read = partial(_fingerprint_files, os.fsencode(os.path.join(folder, "")), split.encode(), limit)
    names = iter(paths)
    chunks = iter(lambda: list(islice(names, _CHUNK)), [])
    joined = bytearray()
    with ThreadPoolExecutor(_THREADS) as threads:
        for chunk in chunks:
            # Threads hide a disk's or a network's delay, but slow down reads from the page cache.
            start = time.perf_counter()
            joined += read(chunk)
            if time.perf_counter() - start > _SLOW_SECONDS * _CHUNK:
                joined += b"".join(threads.map(read, islice(chunks, _THREADS)))
    return as_numbers(joined)


def _fingerprint_files(folder: bytes, split: bytes, limit: int, paths: Sequence[bytes]) -> bytes:
    found = []
    for path in paths:
        try:
            file = os.open(folder + path, _FLAGS)
            try:
                head = os.read(file, _HEAD)
                if len(head) < _HEAD:
                    found.append(fingerprint(head or split + path))
                else:
                    size = min(os.lseek(file, 0, os.SEEK_END), limit)
                    found.append(picture_fingerprint(head, size, partial(read_at, file)))
            finally:
                os.close(file)
        except OSError:
            found.append(fingerprint(split + path))
    return b"".join(found)


def read_at(file: int, offset: int, count: int) -> bytes:
    os.lseek(file, offset, os.SEEK_SET)
    return os.read(file, count)
