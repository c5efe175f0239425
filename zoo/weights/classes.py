"""The names of a model's outputs: from the user, or from whatever a file records."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from zoo.errors import UserError
from zoo.weights.files import read_json

Classes = str | os.PathLike[str] | Sequence[str | int]

_ABOUT_CLASSES = re.compile(r"class|label|categor|^names$", re.IGNORECASE)
_FROM_INDEX = re.compile(r"(idx|index|id)_?(to|2)", re.IGNORECASE)
_LISTS_NAMES = re.compile(r"(classes|names)$", re.IGNORECASE)


def read_classes(given: Classes | None) -> list[str] | None:
    """The `classes` key: a list, a JSON file, or a text file with a name on each line."""
    if given is None:
        return None
    listed: Any = given
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        if not path.is_file():
            raise UserError(f"classes={given} is no file. Write a list as classes=[cat,dog].")
        listed = read_json(path) if path.suffix.lower() == ".json" else _read_lines(path)
    names = by_index(listed)
    if not names:
        raise UserError(f"classes={given} must list names, or pair them with the indices from 0.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(f"classes names '{repeated[0]}' twice. Give each output its own name.")
    return names


def by_index(value: Any, key: str = "") -> list[str] | None:
    """The names in a list, or in a map from names to indices or the other way round.

    Where the names are numbers too, the values' type or the map's `key` says which way it goes.
    """
    if isinstance(value, Mapping):
        ways: list[Iterable[tuple]] = [zip(value.values(), value, strict=True), value.items()]
        if _FROM_INDEX.search(key) or all(isinstance(name, str) for name in value.values()):
            ways.reverse()
        for pairs in ways:
            names = {str(index): name for index, name in pairs if isinstance(index, int | str)}
            if names.keys() == set(map(str, range(len(value)))):
                return by_index([names[str(index)] for index in range(len(value))])
    if isinstance(value, list | tuple) and all(type(name) in (str, int) for name in value):
        return [str(name) for name in value]
    return None


def recorded_classes(
    entries: Iterable[tuple[str, Any]], count: int
) -> tuple[list[str] | None, str]:
    """The `count` names that a file keeps under a key such as `labels`, or why there is doubt."""
    maps, lists = {}, {}
    for key, value in entries:
        names = by_index(value, key) if _ABOUT_CLASSES.search(key) else None
        if not names or not len(names) == len(set(names)) == count:
            continue
        if isinstance(value, Mapping):
            maps[key] = names
        elif isinstance(value[0], str) or _LISTS_NAMES.search(key):
            lists[key] = names
    found = maps or lists  # A map states the indices, which a list only suggests.
    if len(set(map(tuple, found.values()))) > 1:
        return None, f"has names under {' and '.join(found)} that disagree"
    return next(iter(found.values()), None), ""


def _read_lines(path: Path) -> list[str]:
    try:
        lines = [line.strip() for line in path.read_text("utf-8-sig").strip().splitlines()]
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8. Save it again as that.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if "" in lines:
        raise UserError(f"{path} has an empty line among its names. Remove it, or name it.")
    return lines
