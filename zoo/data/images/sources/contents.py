"""A picture's fingerprint, from as little of its file as tells it from others."""

from collections.abc import Callable

from zoo.data.identity import fingerprint

MAX_FILE_BYTES = 1 << 30
HEAD, _WINDOW = 2048, 512
# In these a pixel may change and leave the size, and all the bytes around it, as they were.
_UNCOMPRESSED = (b"BM", b"II", b"MM", b"P")


def picture_fingerprint(head: bytes, size: int, read: Callable[[int, int], bytes]) -> bytes:
    """Of a compressed picture's size, start, middle and end, and of any other's every byte.

    `read` takes an offset and a count. Checkpoints hold these, so the function may never change.
    """
    if size <= HEAD:
        return fingerprint(head)
    if head.startswith(_UNCOMPRESSED):
        return fingerprint(read(0, size))
    return fingerprint(
        b"%d %b%b%b" % (size, head, read(size // 2, _WINDOW), read(size - _WINDOW, _WINDOW))
    )


def bytes_fingerprint(data: bytes) -> bytes:
    return picture_fingerprint(data[:HEAD], len(data), lambda at, count: data[at : at + count])


def member_fingerprint(read: Callable[[int, int], bytes], start: int, size: int) -> bytes:
    """Of the picture that lies at `start` in a larger file."""
    head = read(start, min(size, HEAD))
    return picture_fingerprint(head, size, lambda at, count: read(start + at, count))
