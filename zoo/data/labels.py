"""Labels as people and programs spell them."""

import re
import unicodedata
from collections.abc import Collection
from decimal import Decimal

SYNSET = re.compile(r"n\d{8}")
#: What a column or field of labels is called, the likeliest first.
LABEL_HEADINGS = ("label", "labels", "class", "classname", "category", "target", "species")

_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_EXPONENT = re.compile(r"[-+]?\d(\.\d+)?[eE][-+]\d\d")  # As NumPy and spreadsheets write it.
# How pandas, R and databases write a gap. "None" is one only among numbers.
_GAPS = {"", "NA", "N/A", "n/a", "NaN", "nan", "NAN", "<NA>", "NULL", "null", r"\N"}
_FLAGS = dict.fromkeys(("1", "true", "yes"), True) | dict.fromkeys(("0", "false", "no", ""), False)


def fold(name: str) -> str:
    """A name without the differences of case and accent encoding that file systems bring."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def heading_key(heading: str) -> str:
    return re.sub(r"[\W_]", "", fold(heading))


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def is_fraction(text: str) -> bool:
    return bool((number := _NUMBER.fullmatch(canonical(text))) and number[1])


def canonical(label: str) -> str:
    """One form for the spellings of a label that differ in accents' encoding, spaces or zeros."""
    if _EXPONENT.fullmatch(label):
        return format(Decimal(label).normalize(), "f")
    if (number := _NUMBER.fullmatch(label)) and number[1]:
        return label.rstrip("0").rstrip(".,")
    return _tidy(label)


def read_labels(cells: Collection[str]) -> dict[str, str]:
    """The label in each of the distinct `cells`, or "" where it is a gap."""
    gaps = _GAPS
    if all(cell in _GAPS or cell == "None" or is_number(cell) for cell in cells):
        gaps = _GAPS | {"None"}
    return {cell: "" if cell in gaps else _label(cell) for cell in cells}


def read_flag(cell: str) -> bool | None:
    """Yes or no, where a gap is a no. None for anything else."""
    return cell not in _GAPS and _FLAGS.get(fold(canonical(cell)))


def _label(cell: str) -> str:
    # ImageNet's own table follows each synset id with bounding boxes.
    if re.fullmatch(rf"({SYNSET.pattern}( \d+){{4}} ?)+", cell):
        return cell.split()[0]
    # A column of whole numbers with a gap in it comes back from pandas as 3.0.
    return cell[:-2] if re.fullmatch(r"\d+\.0", cell) else _tidy(cell)


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", re.sub(r"[^\S\n]+", " ", text)).strip()
