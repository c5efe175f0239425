"""Which pictures some weights have met."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from zoo.data import images  # It imports Lightning only once its data module is used.
from zoo.data.division import Past
from zoo.data.format_1 import pictures as format_1
from zoo.data.identity import SampleRecord
from zoo.data.images.account import quietly
from zoo.data.images.options import READING_KEYS, read_by_us
from zoo.errors import UserError
from zoo.weights.checkpoint import Checkpoint
from zoo.weights.record import Weights

Keys = Mapping[str, Any]


def record_of(weights: Weights | Checkpoint) -> SampleRecord:
    """Empty where that can't be known."""
    if format_1.began_in_it(weights):
        return format_1.record_of(weights)
    return SampleRecord.from_dict(weights.samples) if weights.samples else SampleRecord()


def tuning(weights: Weights | None) -> Past:
    """For a new run that starts from `weights`."""
    return Past(record_of(weights)) if weights else Past()


def resuming(saved: Checkpoint, keys: Keys) -> Past:
    """`keys` are the `data.*` keys that the run goes on with."""
    if format_1.began_in_it(saved):
        return format_1.resuming(saved, keys)
    return Past(record_of(saved), "resume")


def evaluating(weights: Weights, keys: Keys, own_root: bool) -> Past:
    """`keys` are the `data.*` keys of the evaluation."""
    if format_1.began_in_it(weights):
        return format_1.evaluating(weights, keys, own_root)
    return Past(record_of(weights), "evaluate")


def carried_keys(
    weights: Weights, keys: Keys, split: str, open_data: Callable[[Keys], images.ImageData]
) -> Keys:
    """Which of a run's keys for reading its root also hold for the other root in `keys`.

    All do for a copy of its data. For other data the column of labels does, if that has it.
    """
    trained_on = weights.config.get("data", {})
    if not (read_by_us(trained_on) and trained_on.get("root") and keys.get("root")):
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
        with suppress(UserError), quietly():
            data = open_data(choice)
            data.division[split]
            if choice == column or data.division.follows_record:
                return choice
    return {}
