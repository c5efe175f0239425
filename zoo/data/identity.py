"""Knowing a sample by its content, and the record of which samples a model has met."""

import base64
import hashlib
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from zoo.data.split_names import SPLITS
from zoo.errors import UserError

#: Among a million samples, two that differ share a fingerprint once in 500 data sets. They are
#: then taken for copies, so a collision never puts a trained sample into a score.
FINGERPRINT_BYTES = 6


def fingerprint(content: bytes) -> bytes:
    """Checkpoints hold these, so the function may never change."""
    return hashlib.sha1(content, usedforsecurity=False).digest()[:FINGERPRINT_BYTES]


def as_numbers(joined: bytes | bytearray) -> np.ndarray:
    """Fingerprints that lie end to end, as uint64."""
    wide = np.zeros((len(joined) // FINGERPRINT_BYTES, 8), np.uint8)
    wide[:, :FINGERPRINT_BYTES] = np.frombuffer(joined, np.uint8).reshape(-1, FINGERPRINT_BYTES)
    return wide.view("<u8")[:, 0]


def fingerprints(contents: Iterable[bytes]) -> np.ndarray:
    joined = bytearray()
    for content in contents:
        joined += fingerprint(content)
    return as_numbers(joined)


def among(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """`np.isin`, for an array that is sorted already."""
    if not len(ordered):
        return np.zeros(len(values), bool)
    return ordered.take(np.searchsorted(ordered, values), mode="clip") == values


def distinct(*arrays: np.ndarray) -> np.ndarray:
    """`np.unique` of all `arrays`, which on a million numbers takes many times as long."""
    ordered = np.sort(np.concatenate(arrays))
    return ordered[np.r_[True, ordered[1:] != ordered[:-1]]] if len(ordered) else ordered


def _none() -> np.ndarray:
    return np.empty(0, np.uint64)


@dataclass(frozen=True)
class SampleRecord:
    """The sorted fingerprints of what a model was trained on, and of what was held out from it."""

    train: np.ndarray = field(default_factory=_none)
    val: np.ndarray = field(default_factory=_none)
    test: np.ndarray = field(default_factory=_none)

    @classmethod
    def of(cls, **splits: np.ndarray) -> Self:
        return cls(**{name: distinct(prints) for name, prints in splits.items()})

    def holds(self, split: str, prints: np.ndarray) -> np.ndarray:
        return among(prints, getattr(self, split))

    def __len__(self) -> int:
        return len(self.train) + len(self.val) + len(self.test)

    def __or__(self, other: "SampleRecord") -> "SampleRecord":
        return SampleRecord(*(distinct(getattr(self, s), getattr(other, s)) for s in SPLITS))

    def to_dict(self) -> dict[str, str]:
        """As text for a checkpoint or for JSON. docs/checkpoints.md gives the format."""
        packed = {}
        for split in SPLITS:
            gaps = np.diff(getattr(self, split), prepend=np.uint64(0)).astype("<u8")
            planes = gaps.view(np.uint8).reshape(-1, 8).T[:FINGERPRINT_BYTES]
            packer = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
            packed[split] = packer.compress(planes.tobytes()) + packer.flush()
        return {split: base64.b64encode(data).decode() for split, data in packed.items()}

    @classmethod
    def from_dict(cls, saved: Mapping[str, str]) -> Self:
        try:
            planes = (zlib.decompress(base64.b64decode(saved[split])) for split in SPLITS)
            rows = (np.frombuffer(p, np.uint8).reshape(FINGERPRINT_BYTES, -1).T for p in planes)
            return cls(*(as_numbers(gaps.tobytes()).cumsum() for gaps in rows))
        except (KeyError, TypeError, ValueError, zlib.error) as error:
            raise UserError(f"The weights' record of their samples is damaged: {error}.") from None
