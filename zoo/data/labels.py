"""From labels as people write them to class names."""

import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from decimal import Decimal

log = logging.getLogger(__name__)

SYNSET = re.compile(r"n\d{8}")
#: What a column or field of labels is called, the likeliest first.
LABEL_HEADINGS = ("label", "labels", "class", "classname", "category", "target", "species")

_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_EXPONENT = re.compile(r"[-+]?\d(\.\d+)?[eE][-+]\d\d")  # As NumPy and spreadsheets write it.
# How pandas, R and databases write a gap. "None" is one only among numbers.
_GAPS = {"", "NA", "N/A", "n/a", "NaN", "nan", "NAN", "<NA>", "NULL", "null", r"\N"}


def fold(name: str) -> str:
    """A name without the differences of case and accent encoding that file systems bring."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def heading_key(heading: str) -> str:
    return re.sub(r"[\W_]", "", fold(heading))


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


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


def name_classes(
    labels: Collection[str], where: object, learned: Collection[str]
) -> dict[str, str]:
    """The class of each of the distinct `labels`. Spellings of one label share the shortest.

    But those that the `learned` classes tell apart stay apart.
    """
    spellings = defaultdict(list)
    for label in sorted(labels, key=lambda label: (len(label), label)):
        # After 1.9, 1.10 is a section and not a fraction.
        section = label.endswith(".10") and f"{label[:-2]}9" in labels
        spellings[label if section else canonical(label)].append(label)
    names = {label: group[0] for group in spellings.values() for label in group}
    forms = Counter(map(canonical, learned))
    names |= {name: name for name in learned if name in names and forms[canonical(name)] > 1}
    seen: dict[str, str] = {}
    for name in sorted(set(names.values())):
        form = fold(unicodedata.normalize("NFKC", name)).lstrip("0")
        if (other := seen.setdefault(form, name)) != name:
            log.warning("%s has both '%s' and '%s'. They are two classes.", where, other, name)
    return names


def group_by_class(
    paths: Mapping[str, list[str]], where: object, learned: Collection[str]
) -> list[tuple[str, list[str]]]:
    """Each class and its paths, both sorted, from the `paths` of each label."""
    classes: dict[str, list[str]] = defaultdict(list)
    for label, name in name_classes(paths.keys(), where, learned).items():
        classes[name] += paths[label]
    return [(name, sorted(classes[name])) for name in sorted(classes)]


def warn_of_several(labels: Collection[str], where: object) -> None:
    """Say so if some of the distinct `labels` look like lists of labels."""
    lists = []
    for label in sorted(labels):
        parts = re.split(r"\s*[,/+&]\s*", label)
        parts = parts if len(parts) > 1 else label.split()
        of_labels = len(parts) > 1 and all(p in labels or p.isdigit() for p in parts)
        if (of_labels and not is_number(label)) or re.search(r"\w ?[;|] ?\w|^\[.*,.*\]$", label):
            lists.append(label)
    if lists:
        log.warning(
            "%s seems to have several labels in a cell, as in '%s'. A picture has one class, so"
            " each combination is a class of its own (%d of them).",
            *(where, lists[0], len(lists)),
        )


def _label(cell: str) -> str:
    # ImageNet's own table follows each synset id with bounding boxes.
    if re.fullmatch(rf"({SYNSET.pattern}( \d+){{4}} ?)+", cell):
        return cell.split()[0]
    # A column of whole numbers with a gap in it comes back from pandas as 3.0.
    return cell[:-2] if re.fullmatch(r"\d+\.0", cell) else _tidy(cell)


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", re.sub(r"[^\S\n]+", " ", text)).strip()
