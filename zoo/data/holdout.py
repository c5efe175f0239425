"""Stratified hold-outs and folds, in which a group stays whole.

`strata` number each sample's class. `keys` are integers that decide the order in which samples are
held out, and stay the same when other samples come and go. `groups` are as `link` gives them.
"""

import heapq
from collections.abc import Sequence

import numpy as np

from zoo.data.randomness import derive, uniform

_MOST_BINS, _LEAST_IN_BIN = 10, 20


def strata_of(targets: np.ndarray) -> np.ndarray:
    """The class of each sample, or its rarest tag, or the decile of its first number."""
    if targets.ndim == 1:
        return targets
    filled = np.nan_to_num(targets)
    if ((filled == 0) | (filled == 1)).all():
        by_rarity = np.c_[filled[:, filled.sum(0).argsort(kind="stable")], np.ones(len(filled))]
        return by_rarity.argmax(1)
    ordered = np.sort(filled[:, 0])
    bins = min(max(len(ordered) // _LEAST_IN_BIN, 1), _MOST_BINS)
    return np.searchsorted(ordered[np.arange(1, bins) * len(ordered) // bins], filled[:, 0])


def hold_out(
    strata: np.ndarray,
    keys: np.ndarray,
    groups: np.ndarray,
    fractions: Sequence[float],
    seed: int,
    kept: np.ndarray | None = None,
) -> np.ndarray:
    """Each sample's part: 0 for the remainder, and from 1 on for each of `fractions`.

    A part gets at least one group of a stratum, so long as the remainder keeps one. The samples
    that are `kept` stay in the remainder.
    """
    order, stratum, sizes, barred = _queue(strata, keys, groups, seed, kept)
    totals = np.bincount(stratum, sizes).astype(np.int64)
    before = sizes.cumsum() - sizes - (totals.cumsum() - totals)[stratum]
    barred |= before + sizes == totals[stratum]
    parts, taken = np.zeros(len(order), np.int8), np.zeros_like(totals)
    for part, fraction in enumerate(fractions, start=1):
        upto = taken + np.rint(totals * fraction).astype(np.int64)
        wanted = (2 * before + sizes <= 2 * upto[stratum]) | (before == taken[stratum])
        chosen = wanted & ~barred & (parts == 0) & (fraction > 0)
        parts[chosen] = part
        taken += np.bincount(stratum[chosen], sizes[chosen], len(totals)).astype(np.int64)
    return _of_samples(parts, order, groups)


def deal_folds(
    strata: np.ndarray, keys: np.ndarray, groups: np.ndarray, folds: int, seed: int
) -> np.ndarray:
    """Each sample's fold. The largest group goes first, to the fold with least of its stratum."""
    order, stratum, sizes, _ = _queue(strata, keys, groups, seed)
    turn = np.lexsort((-sizes, stratum))
    dealt, loads, current = [], [(0, 0, fold) for fold in range(folds)], -1
    for own, size in zip(stratum[turn].tolist(), sizes[turn].tolist(), strict=True):
        if own != current:
            loads, current = sorted((0, total, fold) for _, total, fold in loads), own
        share, total, fold = loads[0]
        heapq.heapreplace(loads, (share + size, total + size, fold))
        dealt.append(fold)
    return _of_samples(np.array(dealt, np.int64), order[turn], groups)


def _queue(
    strata: np.ndarray,
    keys: np.ndarray,
    groups: np.ndarray,
    seed: int,
    kept: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The groups, shuffled within their strata, with their strata, sizes, and whether kept.

    A group counts in the stratum of its rarest sample, so that rare classes reach every part.
    """
    draws = uniform(derive(seed, "split"), keys, 1)[0]
    sizes = np.bincount(groups, minlength=len(groups))
    if (followers := np.flatnonzero(groups != np.arange(len(groups)))).size:
        by_rarity = np.bincount(strata).argsort(kind="stable")
        rarity = by_rarity.argsort()[strata]
        np.minimum.at(rarity, groups[followers], rarity[followers])
        strata = by_rarity[rarity]
    if kept is not None:
        draws[groups[kept]] = 2
    order = np.flatnonzero(sizes)
    order = order[np.lexsort((draws[order], strata[order]))]
    return order, strata[order], sizes[order], draws[order] == 2


def _of_samples(values: np.ndarray, order: np.ndarray, groups: np.ndarray) -> np.ndarray:
    spread = np.zeros(len(groups), values.dtype)
    spread[order] = values
    return spread[groups]
