"""A worker's job: turning a batch of samples into bytes for the device."""

import math
import mmap
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from zoo.data.images.pipeline.jpegs import Jpeg, is_whole, plain_jpeg
from zoo.data.images.pipeline.packs import (
    SKIPPED,
    Cache,
    Pack,
    end_to_end,
    interleaved_row,
)
from zoo.data.images.pipeline.pictures import open_sample, some_sizes
from zoo.data.images.pipeline.user_transform import UserTransform, generators_kept
from zoo.data.images.sources.splits import ArraySplit, EncodedSplit, Split
from zoo.pictures import PixelOptions, UnreadablePicture, decode
from zoo.weights.evaluation_view import centre_view
from zoo.weights.preprocessing import Preprocessing

_MAX_STAND_INS = 1000


class RawBatch(NamedTuple):
    """A batch on its way to the device.

    `data` holds the pixels of the pictures decoded so far, then the files of those that are left
    to the GPU, whose lengths are the nonzero entries of `jpeg_bytes`. `table` is the table of the
    `Pack` that results when those are decoded whole. `failures` maps paths to reasons.
    """

    data: Tensor
    table: np.ndarray
    jpeg_bytes: np.ndarray
    failures: dict[str, str]


class _Picture(NamedTuple):
    row: tuple[int, ...]
    data: bytes
    encoded: bool = False


@dataclass(frozen=True)
class Reader:
    """Reads pictures either whole, to be cropped at random, or as `view` evaluates them.

    A whole picture is reduced by the largest power of two that keeps `detail` pixels on its
    short side. With `stand_in`, the next readable sample takes the place of an unreadable one, so
    that every training batch has the same shape. With `leave_jpegs`, the files that a GPU can take
    are passed on as they are. With a `transform`, each sample comes in a row with its seed.
    """

    split: Split
    view: Preprocessing | None = None
    detail: int = 336
    stand_in: bool = False
    leave_jpegs: bool = False
    options: PixelOptions | None = None
    transform: UserTransform | None = None
    #: Which JPEGs were found to be whole. Forked workers share it, so each is checked once.
    checked: np.ndarray = field(default_factory=lambda: np.empty(0, bool), compare=False)

    def __post_init__(self) -> None:
        if len(self.checked) != len(self.split):
            shared = np.frombuffer(mmap.mmap(-1, len(self.split) + 1), bool, len(self.split))
            object.__setattr__(self, "checked", shared)

    def __getitem__(self, samples: np.ndarray) -> RawBatch:
        failures: dict[str, str] = {}
        if self.transform:
            with generators_kept():
                pictures = [self._read_any(at, failures, seed) for at, seed in samples.tolist()]
        else:
            pictures = [self._read_any(sample, failures) for sample in samples.tolist()]
        encoded = np.array([picture.encoded for picture in pictures])
        order = encoded.argsort(kind="stable")
        table = np.array([picture.row for picture in pictures], np.int64)
        table[order] = end_to_end(table[order])
        lengths = np.array([len(picture.data) for picture in pictures])
        data = torch.empty(int(lengths.sum()), dtype=torch.uint8)
        np.concatenate([np.frombuffer(pictures[i].data, np.uint8) for i in order], out=data.numpy())
        return RawBatch(data, table, lengths * encoded, failures)

    def new_cache(self, capacity: int, device: torch.device) -> Cache:
        """An empty cache, or a full one where the pictures need no reading at all."""
        if self.view or self.transform or not isinstance(self.split, ArraySplit):
            return Cache(len(self.split), capacity, device)
        cache = Cache(len(self.split), self.split.pixels.size, device)
        cache.put(np.arange(len(self.split)), Pack.of_array(self.split.pixels))
        return cache

    def estimate_bytes(self, count: int) -> int:
        """About how much memory `count` decoded pictures take, judging by some headers."""
        if self.view:
            return count * 3 * math.prod(self.view.shape)
        if isinstance(self.split, ArraySplit):
            return 0
        sizes = [3 * w * h / self._reduction(w, h) ** 2 for w, h in some_sizes(self.split)]
        return int(count * np.mean(sizes)) if sizes else 0

    def _read_any(self, sample: int, failures: dict[str, str], seed: int = 0) -> _Picture:
        # Where a whole set is unreadable, one long search in a batch is enough to show it.
        most = min(_MAX_STAND_INS, len(self.split))
        for step in range(most if self.stand_in and len(failures) < most else 1):
            try:
                return self._read((sample + step) % len(self.split), seed)
            except UnreadablePicture as error:
                failures[error.path] = error.reason
        return _Picture(interleaved_row((0, 0), SKIPPED), b"")

    def _read(self, sample: int, seed: int) -> _Picture:
        if isinstance(self.split, ArraySplit):
            picture = Image.fromarray(self.split.pixels[sample])
        elif self.leave_jpegs and (jpeg := self._for_gpu(self.split, sample)):
            row = interleaved_row((jpeg.height, jpeg.width, 3), sample)
            return _Picture(row, jpeg.data, encoded=True)
        else:
            with open_sample(self.split, sample) as (header, _):
                picture = decode(header, self._reduction(*header.size), self.options)
        if self.transform:
            picture = self.transform(picture.convert("RGB"), seed)
        elif self.view:
            picture = centre_view(picture, self.view)
        shape = [picture.height, picture.width] + ([] if picture.mode == "L" else [3])
        return _Picture(interleaved_row(shape, sample), picture.tobytes())

    def _for_gpu(self, split: EncodedSplit, sample: int) -> Jpeg | None:
        try:
            jpeg = plain_jpeg(split.read(sample))
        except OSError:
            return None  # Pillow's path reports it.
        if not jpeg or self._reduction(jpeg.width, jpeg.height) != 1:
            return None
        self.checked[sample] = self.checked[sample] or is_whole(jpeg)
        return jpeg if self.checked[sample] else None

    def _reduction(self, width: int, height: int) -> int:
        halvings = max(min(width, height) // self.detail, 1).bit_length() - 1
        return 1 if self.view or self.transform else 1 << halvings
