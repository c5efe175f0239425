"""The targets of `task=regression`: a column of numbers for each."""

import math
import re
from collections.abc import Sequence

import numpy as np

from zoo.data.cells import Cells, Labels
from zoo.data.labels import read_labels
from zoo.data.tags import for_outputs
from zoo.errors import UserError

_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def number_targets(cells: Cells, known: Sequence[str] = ()) -> Labels:
    """An empty cell, or one that says NA, is a missing target."""
    labels = read_labels(cells.texts)
    commas = [text for text in cells.texts if _DECIMAL_COMMA.fullmatch(text)]
    unsure = all(map(_THOUSANDS.fullmatch, commas)) or any("." in text for text in cells.texts)
    if commas and unsure:
        raise UserError(
            f"{cells.first(commas[0])}: the comma in {commas[0]} may mark decimals or thousands. "
            "Write numbers as 1234.5."
        )
    numbers = [_number(cells, text) if labels[text] else math.nan for text in cells.texts]
    # A lone target needs no name to be matched by.
    names = list(known) if len(known) == len(cells.columns) == 1 else cells.columns
    return for_outputs(cells, names, np.array(numbers, np.float64)[cells.codes], known, math.nan)


def _number(cells: Cells, text: str) -> float:
    try:
        number = float(text.replace(",", ".").replace("−", "-"))
    except ValueError:
        several = re.search(r"\w ?[|;] ?\w|^\[", text)
        raise UserError(
            f"{cells.first(text)}: '{text}' is no number. Mend it, or for "
            + ("tags set task=multilabel." if several else "classes set task=classification.")
        ) from None
    if not math.isfinite(number):
        raise UserError(f"{cells.first(text)}: {text} is not finite. Empty the cell to skip it.")
    return number
