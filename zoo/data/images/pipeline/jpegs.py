"""Which JPEG files a GPU may be given: those that it decodes to the picture that Pillow would.

nvJPEG ignores EXIF rotation, decodes progressive files one by one in software, assumes YCbCr, and
fills in a truncated file without complaint. Headers are read here, since Pillow's parser would be
half of a worker's time. Whatever is unusual is left to Pillow, which decodes it or says why not.
That includes every header that libjpeg would refuse, since some of those crash nvJPEG.
"""

import re
import struct
from functools import lru_cache
from io import BytesIO
from typing import NamedTuple

from zoo.pictures import UnreadablePicture, decode, open_stream, orientation
from zoo.weights.evaluation_view import MAX_ASPECT

_MIN_SIDE, _MAX_SIDE = 64, 8192
# Every worker holds a batch of files.
_MAX_BYTES = 2 << 20
# Each component's sampling factors: grey, 4:4:4, 4:2:2 and 4:2:0.
_SUBSAMPLINGS = {b"\x11", b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11"}

_START, _END = b"\xff\xd8", b"\xff\xd9"
_BASELINE_FRAME, _HUFFMAN, _SCAN, _QUANTISATION = 0xFFC0, 0xFFC4, 0xFFDA, 0xFFDB
_RESTART_INTERVAL, _EXIF_OR_XMP, _ADOBE, _COMMENT = 0xFFDD, 0xFFE1, 0xFFEE, 0xFFFE
_NEEDED = {_BASELINE_FRAME, _HUFFMAN, _QUANTISATION, _SCAN}
_ALLOWED = {*_NEEDED, _RESTART_INTERVAL, _COMMENT, *range(0xFFE0, 0xFFF0)}
_AC = 0x10  # In a Huffman table's id.
_SEGMENT = struct.Struct(">HH")
_FRAME = struct.Struct(">BHHB")
_EIGHT_BIT_TABLES = re.compile(rb"([\x00-\x03].{64})+", re.DOTALL)
# Within a scan, 0xff is followed only by a stuffed zero, a restart's number, or padding.
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
# What a lost sector, or a hole in a download, reads as.
_HOLE = bytes(512)


class Jpeg(NamedTuple):
    data: bytes
    height: int
    width: int


def plain_jpeg(data: bytes) -> Jpeg | None:
    """The picture in a file, if it is an upright baseline JPEG of one whole scan."""
    try:
        segments, scan = _header(data)
        frame = segments[_BASELINE_FRAME]
        bits, height, width, components = _FRAME.unpack_from(frame)
    except (ValueError, struct.error):
        return None
    names, factors = frame[_FRAME.size :: 3], frame[_FRAME.size + 1 :: 3]
    short, long = sorted((height, width))
    is_rgb = names == b"RGB" or (_ADOBE in segments and segments[_ADOBE][11:12] != b"\x01")
    if (
        bits != 8
        or factors not in _SUBSAMPLINGS
        or len(frame) != _FRAME.size + 3 * components
        or len(set(names)) != components
        or segments[_SCAN][:1] + segments[_SCAN][1:-3:2] != bytes([components]) + names
        or segments[_SCAN][1 + 2 * components :] != bytes([0, 63, 0])
        or (components != 1 and is_rgb)
        or not _MIN_SIDE <= short <= long <= min(_MAX_SIDE, MAX_ASPECT * short)
    ):
        return None
    end = _MARKER.search(data, scan, _MAX_BYTES)
    if not end or end[0] != _END or data.find(_HOLE, scan, end.start()) >= 0:
        return None
    if _EXIF_OR_XMP in segments and not _is_upright(data):
        return None
    return Jpeg(data[: end.end()], height, width)


def _header(data: bytes) -> tuple[dict[int, bytes], int]:
    """The last segment of each kind before the scan's data, and where that starts."""
    segments: dict[int, bytes] = {}
    quantisers: set[int] = set()
    codes: set[int] = set()
    at = len(_START)
    while data.startswith(_START) and _SCAN not in segments:
        marker, length = _SEGMENT.unpack_from(data, at)
        body = data[at + 4 : at + 2 + length]
        if marker not in _ALLOWED or length < 2:
            break
        if marker == _QUANTISATION:
            if not _EIGHT_BIT_TABLES.fullmatch(body):
                break
            quantisers.update(body[::65])
        elif marker == _HUFFMAN:
            codes.update(_huffman_tables(body))
        elif (marker == _BASELINE_FRAME and marker in segments) or (
            marker == _RESTART_INTERVAL and len(body) != 2
        ):
            break
        segments[marker] = body
        at += 2 + length
    if not segments.keys() >= _NEEDED:
        raise ValueError("not a baseline JPEG")
    pairs = segments[_SCAN][2:-3:2]
    used = {table for pair in pairs for table in (pair >> 4, _AC | pair & 15)}
    if not (used <= codes and quantisers.issuperset(segments[_BASELINE_FRAME][8::3])):
        raise ValueError("a table is missing")
    return segments, at


@lru_cache(maxsize=64)  # Most files have the standard's tables.
def _huffman_tables(body: bytes) -> tuple[int, ...]:
    """The ids of the tables in a segment, each of which must be a prefix code."""
    ids = []
    while body:
        table, counts = body[0], body[1:17]
        symbols, body = body[17 : 17 + sum(counts)], body[17 + sum(counts) :]
        if (
            table not in (0, 1, _AC, _AC | 1)
            or not 0 < len(symbols) == sum(counts) <= 256
            or sum(count << 15 - bits for bits, count in enumerate(counts)) >= 1 << 16
            or (table < _AC and max(symbols) > 11)
        ):
            raise ValueError("a damaged Huffman table")
        ids.append(table)
    return tuple(ids)


def _is_upright(data: bytes) -> bool:
    try:
        with open_stream(lambda: BytesIO(data), str) as (header, _):
            return orientation(header) == 1
    except UnreadablePicture:
        return False


def is_whole(jpeg: Jpeg) -> bool:
    """Whether the data fills the picture. Where it runs out, JPEG hardware shows an earlier one.

    Pillow can tell at an eighth of the size, in under half of the time of decoding it.
    """
    try:
        with open_stream(lambda: BytesIO(jpeg.data), str) as (header, _):
            header.draft("L", (jpeg.width // 8, jpeg.height // 8))
            decode(header)
    except UnreadablePicture:
        return False
    return True
