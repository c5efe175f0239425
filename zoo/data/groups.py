"""Samples that must stay on one side of a split: copies, and those of one patient or source."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from zoo.data.identity import fingerprints

#: Roboflow exports each augmented version of a picture as <source>.rf.<hash>.jpg.
ROBOFLOW = r"([^/]+)\.rf\.[^/]+$"


class Groups(NamedTuple):
    """A key for each sample, 0 where it is in no group, and the `setting` that gives these.

    `given` means that the user chose it. A `vague` id, such as a camera's, may well be meant to
    lie on both sides of the user's own split.
    """

    keys: np.ndarray
    setting: str
    given: bool
    vague: bool = False

    def take(self, samples: np.ndarray) -> "Groups":
        return self._replace(keys=self.keys[samples])


def group_keys(ids: Iterable[str]) -> np.ndarray:
    """Keys that are the same in every table and run. An empty id is no group."""
    keys = fingerprints(map(os.fsencode, ids))
    keys[keys == fingerprints([b""])] = 0
    return keys


def keys_in_paths(paths: Iterable[str], pattern: str) -> np.ndarray:
    search = re.compile("(?!)" if is_none(pattern) else pattern).search
    return group_keys((match[1] or "") if (match := search(path)) else "" for path in paths)


def path_groups(keys: np.ndarray, pattern: str | None, column: object) -> list[Groups]:
    """`keys` were found by `data.group_pattern`, or else by Roboflow's.

    Those count only if `column`, which is `data.group_column`, is not set.
    """
    if is_none(pattern) or (not pattern and (column is not None or not keys.any())):
        return []
    return [Groups(keys, f"data.group_pattern='{pattern or ROBOFLOW}'", given=bool(pattern))]


def is_none(setting: object) -> bool:
    """Whether a key has the value `none`, which turns it off."""
    return isinstance(setting, str) and setting.lower() == "none"


def link(relations: Sequence[np.ndarray]) -> np.ndarray:
    """For each sample, the first that it is tied to by a chain of equal keys other than 0."""
    first = np.arange(len(relations[0]))
    runs = []
    for keys in relations:
        ordered = np.sort(keys)
        if ((ordered[1:] == ordered[:-1]) & (ordered[1:] != 0)).any():
            order = keys.argsort()[np.count_nonzero(keys == 0) :]
            starts = np.flatnonzero(np.r_[True, keys[order][1:] != keys[order][:-1]])
            runs.append((order, starts, np.diff(starts, append=len(order))))
    while runs:
        before = first.copy()
        for order, starts, sizes in runs:
            least = np.minimum.reduceat(first[order], starts).repeat(sizes)
            np.minimum.at(first, first[order], least)
            while not np.array_equal(further := first[first], first):
                first = further
        if np.array_equal(first, before):
            break
    return first
