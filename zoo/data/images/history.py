"""Which pictures some weights have met.

A checkpoint of format 1 has no record of them, only a digest of its files' names. Its record is
made again from its data, where that is still as it was.
"""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from zoo.data.digest import digest_of
from zoo.data.division import Past
from zoo.data.identity import SampleRecord
from zoo.data.images.module import ImageData
from zoo.data.images.options import READING_KEYS, SOURCE_KEYS
from zoo.data.images.sources.splits import ArraySplit, ShardSplit, Split
from zoo.errors import UserError
from zoo.weights.checkpoint import Checkpoint
from zoo.weights.record import Weights

log = logging.getLogger(__name__)

Keys = Mapping[str, Any]

_DIVIDING_KEYS = (*SOURCE_KEYS, "val_fraction", "test_fraction", "split_seed")
_SIZED_FILES = 2000
_DIFFERS = "The data differs from that of this run, whose format knows its files only by name"


def record_of(weights: Weights | Checkpoint) -> SampleRecord:
    """Empty where that can't be known."""
    if weights.samples:
        return SampleRecord.from_dict(weights.samples)
    data = _as_it_was(weights, weights.config.get("data", {}))
    return data.record() if data else SampleRecord()


def tuning(weights: Weights | None) -> Past:
    """For a new run that starts from `weights`."""
    return Past(record_of(weights)) if weights else Past()


def resuming(saved: Checkpoint, keys: Keys) -> Past:
    """`keys` are the `data.*` keys that the run goes on with."""
    if (saved.data_digest or not saved.samples) and (data := _as_it_was(saved, keys)):
        record = record_of(saved) if saved.samples else data.record()
        return Past(record, "resume", version_1=True, digest=_digest(data))
    if record := record_of(saved):
        return Past(record, "resume")
    _require_given_split(saved, keys, "start a new run with weights= and a val folder")
    return Past(use="resume", version_1=True)


def evaluating(weights: Weights, keys: Keys, own_root: bool) -> Past:
    """`keys` are the `data.*` keys of the evaluation."""
    trained_on = weights.config.get("data", {})
    if (weights.samples and not weights.data_digest) or not _read_by_us(trained_on):
        return Past(record_of(weights), "evaluate")
    moved = {**trained_on, **{key: keys[key] for key in SOURCE_KEYS if keys.get(key) is not None}}
    if data := _as_it_was(weights, moved):
        record = record_of(weights) if weights.samples else data.record()
        return Past(record, "evaluate", version_1=True)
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


def carried_keys(
    weights: Weights, keys: Keys, split: str, open_data: Callable[[Keys], ImageData]
) -> Keys:
    """Which of a run's keys for reading its root also hold for the other root in `keys`.

    All do for a copy of its data. For other data the column of labels does, if that has it.
    """
    trained_on = weights.config.get("data", {})
    if not (_read_by_us(trained_on) and trained_on.get("root") and keys.get("root")):
        return {}
    own = {
        k: trained_on[k]
        for k in READING_KEYS
        if k not in keys and trained_on.get(k) not in (None, "auto")
    }
    if "labels" in own and Path(own["labels"]).is_relative_to(trained_on["root"]):
        own["labels"] = Path(keys["root"], Path(own["labels"]).relative_to(trained_on["root"]))
    column = {key: value for key, value in own.items() if key == "label_column"}
    for choice in filter(None, (own, column) if own != column else (own,)):
        with suppress(UserError), _quietly():
            data = open_data(choice)
            data.division[split]
            if choice == column or data.division.follows_record:
                return choice
    return {}


def _read_by_us(keys: Keys) -> bool:
    return "val_fraction" in keys and "_target_" not in keys


def _open(saved: Weights | Checkpoint, keys: Keys) -> ImageData:
    options = {key: keys[key] for key in _DIVIDING_KEYS if key in keys}
    past = Past(use="resume", version_1=True)
    return ImageData(**options, download=False, classes=saved.classes, past=past)


def _as_it_was(saved: Weights | Checkpoint, keys: Keys) -> ImageData | None:
    """The data of a run of format 1, divided as it was, if `keys` give just that."""
    if _read_by_us(keys):
        with suppress(UserError), _quietly():
            data = _open(saved, keys)
            # The earliest runs have no digest either, and can only be taken at their word.
            same_root = keys.get("root") == saved.config["data"].get("root")
            trusted = not saved.data_digest and (same_root or isinstance(saved, Checkpoint))
            if _digest(data) == saved.data_digest or trusted:
                data.record()
                return data
    return None


def _require_given_split(saved: Weights | Checkpoint, keys: Keys, otherwise: str) -> None:
    """A hold-out by names moves when files come and go, and a split of the user's does not."""
    with _quietly():
        division = _open(saved, keys).division
        division["val"]  # If it can't be read at all, that is the cause to name.
    if division.holds_out("val") or keys.get("test_fraction"):
        raise UserError(
            f"{_DIFFERS}, so what it held out can't be told. Restore the data, or {otherwise}."
        )
    log.warning("%s. Its splits are taken as they now are.", _DIFFERS)


@contextmanager
def _quietly() -> Iterator[None]:
    """The data is read again for use, and what there is to say is said then."""
    logger = logging.getLogger("zoo.data")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _digest(data: ImageData) -> str:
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
