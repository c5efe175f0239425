"""Knowing a corpus by its content: a sample of the fingerprints of its passages.

A passage is any run of `PASSAGE` tokens. The sample is those whose fingerprint is below a limit,
so the same passages are chosen wherever they stand. Checkpoints hold it, with the limit as its last
number, so nothing about these fingerprints may change.
"""

from collections.abc import Iterator

import numpy as np

from zoo.data.identity import FINGERPRINT_BYTES, among, distinct
from zoo.data.randomness import uniform

PASSAGE = {"chars": 200, "words": 40, "subwords": 50}

_SAMPLE_SIZE = 50_000
_ALL = 2 ** (8 * FINGERPRINT_BYTES) - 1
_BLOCK = 1 << 18
# Any text of a kind repeats some of its stock phrases. These say what is taken for such.
_STOCK_COUNT, _STOCK_SHARE = 20, 0.01


def sample_passages(ids: np.ndarray, unit: str, earlier: np.ndarray | None = None) -> np.ndarray:
    """The sorted sample of a training text, joined with that of an `earlier` one."""
    limit = min(_ALL * _SAMPLE_SIZE // max(len(ids), 1), _ALL)
    earlier = np.array([limit], np.uint64) if earlier is None or not len(earlier) else earlier
    limit = min(limit, int(earlier[-1]))
    prints, counts = np.unique(_below(limit, ids, unit)[1], return_counts=True)
    kept = prints[counts < _STOCK_COUNT], earlier[earlier < limit]
    return distinct(*kept, np.array([limit], np.uint64))


def trained_tokens(ids: np.ndarray, unit: str, sample: np.ndarray) -> np.ndarray | None:
    """Which tokens may be in a passage of the training text, or None if hardly any is.

    A passage of the sample marks all between the nearest ones that are not in it.
    """
    starts, prints = _below(int(sample[-1]), ids, unit)
    known = among(prints, sample)
    if known.sum() <= _STOCK_SHARE * len(known):
        return None
    changes = np.diff(known, prepend=False, append=False).nonzero()[0].reshape(-1, 2)
    after_last, before_end = np.r_[0, starts + 1], np.r_[starts + PASSAGE[unit] - 1, len(ids)]
    trained = np.zeros(len(ids), bool)
    for first, end in changes:
        trained[after_last[first] : before_end[end]] = True
    return trained


def _below(limit: int, ids: np.ndarray, unit: str) -> tuple[np.ndarray, np.ndarray]:
    """Where the passages with a fingerprint below `limit` start, and their fingerprints."""
    starts, prints = [np.zeros(0, np.int64)], [np.zeros(0, np.uint64)]
    for first, block in _fingerprints(ids, PASSAGE[unit]):
        chosen = np.flatnonzero(block < limit)
        starts.append(first + chosen)
        prints.append(block[chosen])
    return np.concatenate(starts), np.concatenate(prints)


def _fingerprints(ids: np.ndarray, length: int) -> Iterator[tuple[int, np.ndarray]]:
    """A passage's is the sum, over its neighbouring tokens, of the product of a number for each."""
    numbers = uniform(0, np.arange(int(ids.max(initial=0)) + 1), 2) * _ALL
    left, right = numbers.astype(np.uint64) | np.uint64(1)
    for first in range(0, len(ids) - length + 1, _BLOCK):
        block = ids[first : first + _BLOCK + length - 1].astype(np.intp)
        sums = np.zeros(len(block), np.uint64)
        np.cumsum(left.take(block[:-1]) * right.take(block[1:]), out=sums[1:])
        yield first, (sums[length - 1 :] - sums[: 1 - length]) & np.uint64(_ALL)
