"""The targets of classification: a class for each sample, matched to a model's outputs by name."""

import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from difflib import get_close_matches

import numpy as np

from zoo.data.cells import Cells, Labels
from zoo.data.labels import SYNSET, canonical, fold, is_fraction, is_number, read_flag, read_labels
from zoo.data.split_names import words_of
from zoo.errors import UserError
from zoo.weights.imagenet import synsets

log = logging.getLogger(__name__)

_OR_CLASSES = "If each is one class, list the classes with classes=."
_MIRRORED = (
    *(("left", "right"), ("l", "r"), ("east", "west"), ("links", "rechts"), ("gauche", "droite")),
    *(("clockwise", word) for word in ("anticlockwise", "counterclockwise", "anti", "counter")),
    ("cw", "ccw"),
)


def class_targets(cells: Cells, known: Sequence[str] = ()) -> Labels:
    """One column holds the classes' names, and several hold a 1 under the sample's class.

    A cell that is exactly a `known` class is that class, even NA, -1, or 1.00 beside 1.
    """
    learned = set(known)
    if len(cells.columns) > 1:
        cells = _from_one_hot(cells, learned)
    labels = {text: text for text in cells.texts}
    if not cells.in_paths:
        labels = _read_cells(cells, learned)
    names = name_classes(set(labels.values()) - {""}, cells.origin, learned)
    of_text = [names.get(labels[text], "") for text in cells.texts]
    classes = [name for name in dict.fromkeys(of_text) if name]
    if cells.order != "given":
        numbered = cells.order == "number" and all(map(str.isdecimal, classes))
        classes.sort(key=lambda name: (int(name) if numbered else 0, name))
    position = {name: i for i, name in enumerate(classes)}
    values = np.array([position.get(name, -1) for name in of_text], np.int64)[cells.codes[:, 0]]
    return Labels(classes, values, values >= 0)


def match_classes(
    names: list[str], classes: list[str], where: str, first_label: int | None = None
) -> np.ndarray:
    """The index in `classes` of each of `names`.

    Among ImageNet's 1000 classes, a synset id stands for its index, and so does a number.
    """
    index: dict[str, int] = {}
    if len(classes) == len(synsets()) and not any(map(SYNSET.fullmatch, classes)):
        index.update(zip(synsets(), range(len(classes)), strict=True))
    numbered = all(map(str.isdecimal, names)) and not any(map(str.isdecimal, classes))
    if numbered and (len(classes) == len(synsets()) or first_label is not None):
        index.update(_as_indices(names, classes, where, first_label))
    forms = (lambda name: fold(canonical(name)), canonical, str)
    for form in forms:
        index.update((form(name), label) for label, name in enumerate(classes))
    labels = [
        next((index[form(name)] for form in forms[::-1] if form(name) in index), None)
        for name in names
    ]
    unknown = [name for name, label in zip(names, labels, strict=True) if label is None]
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
    return np.array(labels, np.int64)


def are_mirrored(names: Sequence[str]) -> bool:
    """Whether a flip from left to right may turn one of these classes into another."""
    words = {
        re.sub(r"(?<=left)[a-z]+|(?<=right)[a-z]+", "", word)
        for name in names
        for word in words_of(name)
    }
    return any(words.issuperset(pair) for pair in _MIRRORED)


def _as_indices(
    names: list[str], classes: list[str], where: str, first: int | None
) -> dict[str, int]:
    numbers = {name: int(name) for name in names}
    if first is None and min(numbers.values()) > 0:
        raise UserError(
            f"The labels in {where} are numbers, and none is 0. Is '{classes[0]}' 0 or 1? Set"
            " data.first_label=0 or 1. ILSVRC's devkit has yet another order: use its synset ids."
        )
    first = first or 0
    log.info("The numbers in %s are taken as class indices: %d is %s.", where, first, classes[0])
    return {name: n - first for name, n in numbers.items() if 0 <= n - first < len(classes)}


def _from_one_hot(cells: Cells, learned: Collection[str]) -> Cells:
    flags = [read_flag(text) for text in cells.texts]
    if None in flags:
        text = cells.texts[flags.index(None)]
        raise UserError(
            f"{cells.first(text)}: '{text}' is neither 0 nor 1. For a class, set data.label_column"
            " to one column; for numbers, set task=regression."
        )
    marks = np.array(flags, bool)[cells.codes]
    if (several := np.flatnonzero(marks.sum(1) > 1)).size and not learned:
        raise UserError(
            f"{cells.where(several[0], marks[several[0]].argmax())}: this is one of several 1s in"
            " its row. Set task=multilabel, or set data.label_column to one column. To leave"
            " such rows out, list the classes with classes=."
        )
    names = np.array(["", *cells.columns], object)[(marks.argmax(1) + 1) * (marks.sum(1) == 1)]
    return Cells.of(["label"], [names.tolist()], cells.origin, in_paths=True)


def _read_cells(cells: Cells, learned: Collection[str]) -> dict[str, str]:
    """The label of each text. What seems meant for another task is refused."""
    cells.check_formulas(learned)
    labels = read_labels(cells.texts) | {"[]": ""}
    labels = {text: text if text in learned else labels[text] for text in cells.texts}
    distinct, forms = set(labels.values()) - {""}, set(map(canonical, learned))
    new = {text: label for text, label in labels.items() if label and canonical(label) not in forms}
    for text, label in new.items():
        if "\n" in label:
            raise UserError(f"{cells.first(text)}: the label spans lines. Check its quotes.")
    if lists := _lists(new, distinct):
        raise UserError(
            f"{cells.first(lists[0])}: '{lists[0]}' holds several labels. Set task=multilabel."
            f" {_OR_CLASSES}"
        )
    # After 1.9, 1.10 is a section and not a fraction.
    sections = any(label.endswith(".10") and f"{label[:-2]}9" in distinct for label in distinct)
    if not sections and all(is_number(canonical(label)) for label in distinct):
        for text, label in new.items():
            if is_fraction(label):
                raise UserError(
                    f"{cells.first(text)}: {text} is a fraction. To predict a number, set"
                    f" task=regression. {_OR_CLASSES}"
                )
        numbers = set(map(canonical, distinct))
        for text in (text for text, label in new.items() if canonical(label) == "-1"):
            if learned:
                labels[text] = ""
            elif numbers != {"-1", "1"} and "-2" not in numbers:
                others = ",".join(sorted(numbers - {"-1"}, key=float)[:20])
                raise UserError(
                    f"{cells.first(text)}: is -1 a class, or no label? Set classes=[-1,{others}]"
                    f" to learn it, or classes=[{others}] to leave its samples out."
                )
    return labels


def _lists(labels: dict[str, str], distinct: Collection[str]) -> list[str]:
    """The texts that look like lists. One apple pie among apples and pies is a class."""
    plain, joined = [], []
    for text, label in labels.items():
        parts = re.split(r"\s*[,/+&]\s*", label)
        parts = parts if len(parts) > 1 else label.split()
        if re.search(r"\w ?[;|] ?\w|^\[.*,.*\]$", label):
            plain.append(text)
        elif parts[1:] and not is_number(label) and all(part in distinct for part in parts):
            joined.append(text)
    return plain or (joined if 5 * len(joined) >= len(distinct) else [])


def name_classes(labels: Collection[str], where: str, learned: Collection[str]) -> dict[str, str]:
    """The class of each of the distinct `labels`. Spellings of one label share the shortest.

    But 1.1 and 1.10 are two codes, and what the `learned` classes tell apart stays apart.
    """
    forms, spellings = Counter(map(canonical, learned)), defaultdict(list)
    for label in sorted(labels, key=lambda label: (len(label), label)):
        code = is_fraction(label) and label[0] != "0" and canonical(label) not in forms
        spellings[label if code else canonical(label)].append(label)
    names = {label: group[0] for group in spellings.values() for label in group}
    names |= {name: name for name in learned if name in names and forms[canonical(name)] > 1}
    seen: dict[str, str] = {}
    for name in () if learned else sorted(set(names.values())):
        form = fold(unicodedata.normalize("NFKC", name)).lstrip("0")
        # The letters A and a are two classes.
        if (other := seen.setdefault(form, name)) != name and len(name + other) > 2:
            raise UserError(
                f"{where} has both '{other}' and '{name}'. If they are one class, spell them"
                " alike. If they are two, list all the classes with classes=."
            )
    return names
