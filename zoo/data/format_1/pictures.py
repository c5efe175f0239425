"""The pictures of a run of format 1, which knows them only by their names, labels and sizes."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from zoo.data import images  # It imports Lightning only once its data module is used.
from zoo.data.digest import digest_of
from zoo.data.division import Past
from zoo.data.format_1 import RULES
from zoo.data.identity import SampleRecord
from zoo.data.images.account import quietly
from zoo.data.images.options import SOURCE_KEYS, read_by_us
from zoo.data.images.sources.splits import ArraySplit, ShardSplit, Split
from zoo.errors import UserError
from zoo.weights.checkpoint import Checkpoint
from zoo.weights.record import Weights

log = logging.getLogger(__name__)

Keys = Mapping[str, Any]

_DIVIDING_KEYS = (*SOURCE_KEYS, "val_fraction", "test_fraction", "split_seed")
_SIZED_FILES = 2000
_DIFFERS = "The data differs from that of this run, whose format knows its files only by name"


def began_in_it(saved: Weights | Checkpoint) -> bool:
    """A run that has been resumed since has a record of its samples, and keeps its digest."""
    old = bool(saved.data_digest or not saved.samples)
    return old and read_by_us(saved.config.get("data", {}))


def record_of(saved: Weights | Checkpoint, data: images.ImageData | None = None) -> SampleRecord:
    """Empty where that can't be known. `data` is the run's, if it has been found already."""
    if saved.samples:
        return SampleRecord.from_dict(saved.samples)
    data = data or _as_it_was(saved, saved.config["data"])
    return data.record() if data else SampleRecord()


def resuming(saved: Checkpoint, keys: Keys) -> Past:
    if data := _as_it_was(saved, keys):
        return Past(record_of(saved, data), "resume", RULES, _digest(data))
    if record := record_of(saved):
        return Past(record, "resume")
    _require_given_split(saved, keys, "start a new run with weights= and a val folder")
    return Past(use="resume", rules=RULES)


def evaluating(weights: Weights, keys: Keys, own_root: bool) -> Past:
    trained_on = weights.config["data"]
    moved = {**trained_on, **{key: keys[key] for key in SOURCE_KEYS if keys.get(key) is not None}}
    if data := _as_it_was(weights, moved):
        return Past(record_of(weights, data), "evaluate", RULES)
    if not (record := record_of(weights)):
        if own_root:
            _require_given_split(weights, keys, "give other data with data.root=")
        else:
            log.warning(
                "This run's format does not record its samples, and its data is gone from %s, so"
                " these pictures can't be checked against those that it trained on.",
                trained_on.get("root"),
            )
    return Past(record, "evaluate")


def _open(saved: Weights | Checkpoint, keys: Keys) -> images.ImageData:
    options = {key: keys[key] for key in _DIVIDING_KEYS if key in keys}
    past = Past(use="resume", rules=RULES)
    return images.ImageData(**options, download=False, classes=saved.classes, past=past)


def _as_it_was(saved: Weights | Checkpoint, keys: Keys) -> images.ImageData | None:
    """The run's data, divided as it was, if `keys` give just that."""
    with suppress(UserError), quietly():
        data = _open(saved, keys)
        # Without a digest, a run can only be taken at its word.
        same_root = keys.get("root") == saved.config["data"].get("root")
        trusted = not saved.data_digest and (same_root or isinstance(saved, Checkpoint))
        if _digest(data) == saved.data_digest or trusted:
            data.record()
            return data
    return None


def _require_given_split(saved: Weights | Checkpoint, keys: Keys, otherwise: str) -> None:
    """A hold-out by names moves when files come and go, and a split of the user's does not."""
    with quietly():
        division = _open(saved, keys).division
        division["val"]  # If it can't be read at all, that is the cause to name.
    if division.holds_out("val") or keys.get("test_fraction"):
        raise UserError(
            f"{_DIFFERS}, so what it held out can't be told. Restore the data, or {otherwise}."
        )
    log.warning("%s. Its splits are taken as they now are.", _DIFFERS)


def _digest(data: images.ImageData) -> str:
    """Of the training and validation pictures' names, labels and sizes, wherever they lie."""
    parts = [data.own_split(name) for name in ("train", "val")]
    return digest_of(a for part in parts for a in (part.keys(), part.labels, _sizes(part)))


def _sizes(split: Split) -> np.ndarray:
    if isinstance(split, ArraySplit):
        return np.array(split.pixels.shape)
    if isinstance(split, ShardSplit):
        return split.members["size"]
    paths = map(split.path, range(0, len(split), len(split) // _SIZED_FILES + 1))
    return np.array([os.path.isfile(path) and os.path.getsize(path) for path in paths], np.int64)
