"""A digest of a run's data, by which a resume knows it again."""

import hashlib
from collections.abc import Iterable

import numpy as np


def digest_of(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for array in arrays:
        digest.update(len(array).to_bytes(8))
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
