"""The targets of `task=regression`: a column of numbers for each."""

import math
import re
from collections.abc import Sequence

import numpy as np

from zoo.data.cells import Cells, Labels
from zoo.data.labels import read_labels
from zoo.data.split_names import words_of
from zoo.data.tags import for_outputs
from zoo.errors import UserError

_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2}[,.]\d{3}")
_SIDED = re.compile(
    r"c?x|[xy]m(in|ax)|(left|right|angle|steer|rotat|orient|direction|heading|bearing|azimuth)\w*"
    r"|yaw|roll|tilt|theta|deg|degrees?|pos|position|offset|b?box|hour|minute"
)


def number_targets(cells: Cells, known: Sequence[str] = ()) -> Labels:
    """An empty cell, or one that says NA, is a missing target."""
    cells.check_formulas()
    labels = read_labels(cells.texts)
    commas = [text for text in cells.texts if _DECIMAL_COMMA.fullmatch(text)]
    unsure = all(map(_THOUSANDS.fullmatch, commas)) or any("." in text for text in cells.texts)
    if commas and unsure:
        raise UserError(
            f"{cells.first(commas[0])}: the comma in {commas[0]} may mark decimals or thousands. "
            "Write numbers as 1234.5."
        )
    numbers = [_number(cells, text) if labels[text] else math.nan for text in cells.texts]
    _refuse_grouping_points(cells, numbers)
    # A lone target needs no name to be matched by.
    names = list(known) if len(known) == len(cells.columns) == 1 else cells.columns
    return for_outputs(cells, names, np.array(numbers, np.float64)[cells.codes], known, math.nan)


def are_sided(names: Sequence[str], values: np.ndarray) -> bool:
    """Whether a flip from left to right may change one of these targets, as it does an angle."""
    if (np.isin(values, (0, 1)) | np.isnan(values)).all():
        return False
    signed = (values < 0).any(0) & (values > 0).any(0)
    return bool(signed.any()) or any(_SIDED.fullmatch(w) for n in names for w in words_of(n))


def _refuse_grouping_points(cells: Cells, numbers: Sequence[float]) -> None:
    """A column such as 950, 1.200, 15.000, whose largest numbers would be read as its smallest."""
    for codes in cells.codes.T:
        sizes = {cells.texts[i]: abs(numbers[i]) for i in np.unique(codes)}
        pointed = [text for text in sizes if "." in text]
        if pointed and all(map(_THOUSANDS.fullmatch, pointed)):
            largest = max(pointed, key=sizes.__getitem__)
            if any(size > sizes[largest] for size in sizes.values()):
                raise UserError(
                    f"{cells.first(largest)}: the point in {largest} may mark decimals or "
                    f"thousands. Write it as {largest}0 or {largest.replace('.', '')}, and the "
                    "others alike."
                )


def _number(cells: Cells, text: str) -> float:
    try:
        number = float(text.replace(",", ".").replace("−", "-"))
    except ValueError:
        several = re.search(r"\w ?[|;] ?\w|^\[", text)
        raise UserError(
            f"{cells.first(text)}: '{text}' is no number. Write it plainly, as in 1234.5, or for "
            + ("tags set task=multilabel." if several else "classes set task=classification.")
        ) from None
    if not math.isfinite(number):
        raise UserError(f"{cells.first(text)}: {text} is not finite. Empty the cell to skip it.")
    return number
