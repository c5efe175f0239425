"""The classes and their sizes, for the start of a run."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from zoo.data.images.sources.splits import Split

_SHOWN_CLASSES = 20


def describe_classes(splits: Mapping[str, Split]) -> str:
    """The first outputs with their counts in each of `splits`, which share one list of them."""
    classes = next(iter(splits.values())).classes
    labels = [split.labels for split in splits.values()]
    if labels[0].ndim == 1:
        title, counted = "classes", [np.bincount(part, minlength=len(classes)) for part in labels]
    elif all((np.isin(part, (0, 1)) | np.isnan(part)).all() for part in labels):
        title, counted = "positives", [(part == 1).sum(0) for part in labels]
    else:
        title, counted = "known values", [np.isfinite(part).sum(0) for part in labels]
    counts = np.stack(counted, 1)
    present = np.flatnonzero(counts.any(1))

    def entry(label: int) -> str:
        return f"{classes[label]} ({'/'.join(f'{count:,}' for count in counts[label])})"

    text = ", ".join(map(entry, present[:_SHOWN_CLASSES]))
    if len(present) > _SHOWN_CLASSES:
        sizes = counts[present, 0]
        text += f" and {len(present) - _SHOWN_CLASSES:,} more"
        if sizes.min() < sizes.max():
            smallest, largest = (entry(present[at]) for at in (sizes.argmin(), sizes.argmax()))
            text += f". The smallest is {smallest} and the largest {largest}"
    return f"{title} ({'/'.join(splits)}): {text}"


@contextmanager
def quietly() -> Iterator[None]:
    """For a trial reading. The data is read again for use, and its warnings are given then."""
    logger = logging.getLogger("zoo.data")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
