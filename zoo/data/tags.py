"""The targets of `task=multilabel`: from a column of lists, or from columns of 0 and 1."""

import ast
import json
import logging
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from zoo.data.cells import Cells, Labels
from zoo.data.classes import match_classes, name_classes
from zoo.data.labels import canonical, is_fraction, read_flag, read_labels
from zoo.errors import UserError

log = logging.getLogger(__name__)

_SEPARATORS = "|;,"


def tag_targets(cells: Cells, known: Sequence[str] = ()) -> Labels:
    """An empty cell is a missing target. A sample with no tags has `[]`, or zeros."""
    cells.check_formulas(known)
    labels = read_labels(cells.texts) | {text: text for text in cells.texts if text in known}
    flags = all(read_flag(label) is not None or label == "-1" for label in labels.values())
    if len(cells.columns) > 1 or (flags and (not known or list(known) == cells.columns)):
        names, values = cells.columns, _from_flags(cells, labels)
        if not known:
            _refuse_ticks(cells, values)
            if len(names) > 1:
                _refuse_one_each(cells, values)
        return for_outputs(cells, names, values, known, np.nan)
    lists = _read_lists(cells, labels, known)
    spellings = name_classes({tag for tags in lists for tag in tags or ()}, cells.origin, known)
    names = sorted(set(spellings.values()))
    index = {name: i for i, name in enumerate(names)}
    rows = np.zeros((len(lists), len(names)), np.float32)
    for row, tags in zip(rows, lists, strict=True):
        row[[index[spellings[tag]] for tag in tags or ()]] = 1
    missing = np.array([tags is None for tags in lists])[cells.codes[:, 0]]
    values = rows[cells.codes[:, 0]]
    if not known:
        _refuse_one_each(cells, values[~missing], np.flatnonzero(~missing))
    names, values, _ = for_outputs(cells, names, values, known, 0)
    if missing.any():
        log.info(
            "%s: an empty cell means that the tags are not known, so %d samples are left out. "
            "Write [] for a sample that has none.",
            *(cells.where(int(missing.argmax())), missing.sum()),
        )
    values[missing] = np.nan
    return Labels(names, values, ~missing)


def for_outputs(
    cells: Cells, names: list[str], values: np.ndarray, known: Sequence[str], absent: float
) -> Labels:
    """Order the columns as the `known` outputs, of which those without one get `absent`."""
    if known:
        matched = np.full((len(values), len(known)), -np.inf, values.dtype)
        for index, column in zip(
            match_classes(names, list(known), cells.origin), values.T, strict=True
        ):
            matched[:, index] = np.maximum(matched[:, index], column)
        names, values = list(known), np.where(np.isneginf(matched), absent, matched)
    return Labels(names, values, ~np.isnan(values).all(1))


def _from_flags(cells: Cells, labels: dict[str, str]) -> np.ndarray:
    used = set(map(canonical, labels.values()))
    numbers = []
    for text in cells.texts:
        label = labels[text]
        # Beside 0, -1 stands for "unsure" in some tables and for "absent" in others.
        flag = False if canonical(label) == "-1" and "0" not in used else read_flag(label)
        if flag is None:
            raise UserError(
                f"{cells.first(text)}: '{text}' is neither 0 nor 1. Empty the cell if the tag is "
                "not known. For numbers, set task=regression."
            )
        numbers.append(float(flag) if label else np.nan)
    return np.array(numbers, np.float32)[cells.codes]


def _read_lists(
    cells: Cells, labels: dict[str, str], known: Sequence[str]
) -> list[list[str] | None]:
    """The tags in each distinct cell, or None for an empty one."""
    texts = [labels[text] for text in cells.texts]
    for text in filter(is_fraction, texts):
        if "," not in text:
            raise UserError(f"{cells.first(text)}: {text} is a fraction. Set task=regression.")
    plain = [text for text in texts if text not in (*known, "[]")]
    if any(text.startswith("[") for text in plain):
        return [_literal(cells, raw) if labels[raw] else None for raw in cells.texts]
    marks = [mark for mark in _SEPARATORS if any(mark in text for text in plain)]
    if len(marks) > 1:
        text = next(raw for raw in cells.texts if marks[1] in raw)
        raise UserError(
            f"{cells.first(text)}: both '{marks[0]}' and '{marks[1]}' could separate the tags. "
            'Write each cell as a list, such as ["a", "b"].'
        )
    separator = marks[0] if marks else None
    parts = ([t] if t in known else [] if t == "[]" else t.split(separator) for t in texts)
    return [_tidy(tags) if text else None for text, tags in zip(texts, parts, strict=True)]


def _literal(cells: Cells, text: str) -> list[str]:
    """A list as JSON or Python writes it. One of a single tag may have lost its brackets."""
    if not text.startswith("["):
        return _tidy([text])
    with suppress(ValueError):
        return _tidy(json.loads(text))
    # Python would join NumPy's ['a' 'b'] into one string.
    with suppress(ValueError, SyntaxError, MemoryError, RecursionError, TypeError):
        return _tidy(ast.literal_eval(text.replace("' '", "', '")))
    if not text.endswith("]") or set("'\"") & set(text):
        raise UserError(f'{cells.first(text)}: cannot read {text[:60]}. Write it as ["a", "b"].')
    return _tidy(text[1:-1].split("," if "," in text else None))


def _tidy(tags: Sequence[object]) -> list[str]:
    return [tag for tag in (str(tag).strip() for tag in tags) if tag]


def _refuse_ticks(cells: Cells, values: np.ndarray) -> None:
    """A tag that is only ever present or unknown would be always predicted, and score 100%."""
    empty = np.isnan(values)
    for column in np.flatnonzero(empty.any(0) & (values == 1).any(0) & ~(values == 0).any(0)):
        raise UserError(
            f"{cells.where(int(empty[:, column].argmax()), int(column))}: an empty cell means that "
            "the tag is not known, and this column has no 0. Write 0 where the tag is absent."
        )


def _refuse_one_each(cells: Cells, values: np.ndarray, samples: np.ndarray | None = None) -> None:
    if len(values) and (values.sum(1) == 1).all():
        raise UserError(
            f"{cells.where(0 if samples is None else int(samples[0]))}: this sample has exactly "
            "one label, as every other has. Set task=classification, or list the tags in classes=."
        )
