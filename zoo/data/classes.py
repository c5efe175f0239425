"""Matching a split's class names to a model's outputs."""

import logging
from dataclasses import replace
from difflib import get_close_matches

import numpy as np

from zoo.data.images.sources.splits import Split
from zoo.data.labels import SYNSET, canonical, fold
from zoo.errors import UserError
from zoo.weights.imagenet import synsets

log = logging.getLogger(__name__)


def relabel(split: Split, classes: list[str], where: str) -> Split:
    """Make the labels index `classes`, by name.

    Among ImageNet's 1000 classes, a synset id stands for its index, and so does a number.
    """
    index: dict[str, int] = {}
    if len(classes) == len(synsets()) and not any(map(SYNSET.fullmatch, classes)):
        index.update(zip(synsets(), range(len(classes)), strict=True))
    if len(classes) == len(synsets()) and not any(map(str.isdecimal, classes)):
        numbers = {name: int(name) for name in split.classes if name.isdecimal()}
        if len(numbers) == len(split.classes) and max(numbers.values()) < len(classes):
            log.info("The numbers in %s are taken as class indices: 0 is %s.", where, classes[0])
            index.update(numbers)
    forms = (lambda name: fold(canonical(name)), canonical, str)
    for form in forms:
        index.update((form(name), label) for label, name in enumerate(classes))
    labels = [
        next((index[form(name)] for form in forms[::-1] if form(name) in index), None)
        for name in split.classes
    ]
    unknown = [name for name, label in zip(split.classes, labels, strict=True) if label is None]
    if unknown:
        others = f" (nor are {len(unknown) - 1} more)" if len(unknown) > 1 else ""
        if nearest := get_close_matches(unknown[0], classes):
            hint = f"Did you mean {' or '.join(map(repr, nearest))}?"
        else:
            hint = f"They are: {', '.join(classes[:8])}{', …' if len(classes) > 8 else '.'}"
        raise UserError(
            f"The class '{unknown[0]}' in {where} is not among the model's {len(classes)} classes"
            f"{others}. Rename or remove it. {hint}"
        )
    return replace(split, classes=classes, labels=np.array(labels, np.int64)[split.labels])
