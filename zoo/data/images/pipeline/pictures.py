"""The picture of a split's sample, wherever it is kept."""

import math
from contextlib import AbstractContextManager, suppress
from functools import partial
from io import BytesIO
from typing import BinaryIO

import numpy as np
from PIL import Image

from zoo.data.images.sources.splits import ArraySplit, EncodedSplit, Split
from zoo.pictures import PixelOptions, UnreadablePicture, decode, open_stream

_HEADERS_READ = 128


def open_sample(
    split: EncodedSplit, sample: int
) -> AbstractContextManager[tuple[Image.Image, BinaryIO]]:
    """`open_picture` for a file or for a member of a shard."""
    return open_stream(lambda: BytesIO(split.read(sample)), partial(split.path, sample))


def load_sample(split: Split, sample: int, options: PixelOptions | None = None) -> Image.Image:
    """`load_picture` for a sample of any split."""
    if isinstance(split, ArraySplit):
        return Image.fromarray(split.pixels[sample]).convert("RGB")
    with open_sample(split, sample) as (header, _):
        return decode(header, 1, options).convert("RGB")


def usual_size(split: Split) -> tuple[int, int]:
    """The width and height of a picture of the median area."""
    if isinstance(split, ArraySplit):
        return split.pixels.shape[2], split.pixels.shape[1]
    sizes = sorted(some_sizes(split), key=math.prod) or [(1, 1)]
    return sizes[len(sizes) // 2]


def some_sizes(split: EncodedSplit) -> list[tuple[int, int]]:
    """The widths and heights of evenly spaced pictures, from their headers."""
    sizes = []
    for sample in np.linspace(0, len(split) - 1, min(_HEADERS_READ, len(split))).round():
        # An unreadable picture is reported when its batch is read.
        with suppress(UnreadablePicture), open_sample(split, int(sample)) as (header, _):
            sizes.append(header.size)
    return sizes
