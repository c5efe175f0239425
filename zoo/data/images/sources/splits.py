"""A set of pictures, in files, in shards or in memory.

`labels` are the task's targets, and `classes` their names. A source leaves both to the task.
"""

import os
import tarfile
import zlib
from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from zoo.data.identity import FINGERPRINT_BYTES, fingerprints
from zoo.data.images.sources.contents import MAX_FILE_BYTES, bytes_fingerprint
from zoo.data.images.sources.file_prints import file_fingerprints
from zoo.errors import UserError

#: A picture in a shard: where its bytes lie, the CRC of its name, how many blocks of headers lead
#: it, and its fingerprint.
MEMBER = np.dtype(
    [("start", "<i8"), ("size", "<u4"), ("key", "<u4"), ("lead", "<u2"), ("print", "<u8")]
)

_BLOCK = 1 << 14


@dataclass(frozen=True)
class FileSplit:
    """Picture files under `folder`.

    The relative paths lie end to end in one string of bytes: a million Python strings would take
    several times the memory, and every worker process would come to hold its own copy.
    """

    classes: list[str]
    labels: np.ndarray
    folder: str
    text: bytes
    spans: np.ndarray

    @classmethod
    def from_classes(cls, folder: str, classes: Iterable[tuple[str, Sequence[str]]]) -> Self:
        """Pack (class name, relative paths) pairs. Classes with no files are left out."""
        names, counts, texts, lengths = [], [], [], [np.zeros(1, np.int64)]
        for name, paths in classes:
            if paths:
                encoded = os.fsencode("\0".join(paths)).split(b"\0")
                names.append(name)
                counts.append(len(encoded))
                texts.append(b"".join(encoded))
                lengths.append(np.fromiter(map(len, encoded), np.int64))
        bounds = np.concatenate(lengths).cumsum()
        labels = np.repeat(np.arange(len(names)), counts)
        return cls(names, labels, folder, b"".join(texts), np.stack([bounds[:-1], bounds[1:]], 1))

    def __len__(self) -> int:
        return len(self.labels)

    def path(self, sample: int) -> str:
        start, end = self.spans[sample]
        return os.path.join(self.folder, os.fsdecode(self.text[start:end]))

    def names(self) -> Iterator[str]:
        """The paths from `folder` on."""
        return map(os.fsdecode, self._names())

    def read(self, sample: int) -> bytes:
        with open(self.path(sample), "rb", buffering=0) as file:
            # A huge file is cut short, and is then refused by its header or as truncated.
            size = os.fstat(file.fileno()).st_size
            return file.readall() if size <= MAX_FILE_BYTES else file.read(MAX_FILE_BYTES)

    def keys(self) -> np.ndarray:
        """A number for each sample that stays the same when other files come and go."""
        return np.fromiter(map(zlib.crc32, self._names()), np.int64, len(self))

    def fingerprints(self, split: str) -> np.ndarray:
        return file_fingerprints(self.folder, self._some_names, len(self), split)

    def subset(self, samples: np.ndarray) -> Self:
        return replace(self, labels=self.labels[samples], spans=self.spans[samples])

    def _names(self) -> Iterator[bytes]:
        for at in range(0, len(self), _BLOCK):
            yield from self._some_names(slice(at, at + _BLOCK))

    def _some_names(self, rows: slice) -> Iterator[bytes]:
        starts, ends = self.spans[rows].T.tolist()
        return map(self.text.__getitem__, map(slice, starts, ends))


class Shard(NamedTuple):
    """A tar `file`, the `name` to show for it, and its size and time when it was indexed."""

    file: str
    name: str
    stamp: tuple[int, int]


@dataclass(frozen=True)
class ShardSplit:
    """Pictures in tar files. Offsets count through all the `shards`, which begin at `starts`.

    Names stay in the shards' own headers, so a sample takes 34 bytes of memory.
    """

    classes: list[str]
    labels: np.ndarray
    shards: list[Shard]
    starts: list[int]
    members: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def path(self, sample: int) -> str:
        """A name to show: the shard's path, then the picture's within it."""
        shard, offset, _, lead, _ = self._locate(sample)
        try:
            with open(shard.file, "rb") as file:
                file.seek(offset - lead * tarfile.BLOCKSIZE)
                member = tarfile.TarFile(fileobj=file).next()
        except (OSError, tarfile.TarError):
            member = None
        return f"{shard.name}/{member.name.removeprefix('./') if member else f'byte {offset}'}"

    def read(self, sample: int) -> bytes:
        shard, offset, size, _, expected = self._locate(sample)
        # Opened each time: a thousand shards held open would pass the usual limit.
        with open(shard.file, "rb", buffering=0) as file:
            file.seek(offset)
            data, stat = file.read(size), os.fstat(file.fileno())
        same = not size or bytes_fingerprint(data) == expected.to_bytes(FINGERPRINT_BYTES, "little")
        if not same or (stat.st_size, stat.st_mtime_ns) != shard.stamp:
            raise UserError(f"The shard {shard.name} changed while it was in use. Start again.")
        return data

    def keys(self) -> np.ndarray:
        return self.members["key"].astype(np.int64)

    def fingerprints(self, split: str) -> np.ndarray:
        return self.members["print"].copy()

    def subset(self, samples: np.ndarray) -> Self:
        return replace(self, labels=self.labels[samples], members=self.members.take(samples))

    def _locate(self, sample: int) -> tuple[Shard, int, int, int, int]:
        start, size, _, lead, expected = self.members[sample].item()
        shard = bisect(self.starts, start) - 1
        return self.shards[shard], start - self.starts[shard], size, lead, expected


@dataclass(frozen=True)
class ArraySplit:
    """Pictures of one size in memory: uint8, (N, H, W) for grey or (N, H, W, 3)."""

    classes: list[str]
    labels: np.ndarray
    pixels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def path(self, sample: int) -> str:
        return str(sample)

    def keys(self) -> np.ndarray:
        return np.arange(len(self))

    def fingerprints(self, split: str) -> np.ndarray:
        return fingerprints(picture.tobytes() for picture in self.pixels)

    def subset(self, samples: np.ndarray) -> Self:
        return replace(self, labels=self.labels[samples], pixels=self.pixels[samples])


EncodedSplit = FileSplit | ShardSplit
Split = EncodedSplit | ArraySplit
