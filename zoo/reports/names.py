"""Class names as a figure can show them."""

import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import Any

from matplotlib import font_manager
from matplotlib.font_manager import FontProperties

_MAX_LENGTH = 24


def caption(classes: Sequence[str], index: int) -> tuple[str, list[str]]:
    """A class's name, shortened, and the font families that it needs.

    Where no installed font has its characters, this gives its index, as in `per_class.csv`.
    """
    name = unicodedata.normalize("NFC", " ".join(classes[index].split()))
    name = name if len(name) <= _MAX_LENGTH else f"{name[: _MAX_LENGTH - 1]}…"
    return (name, fonts_for(name)) if all(map(_family_with, name)) else (f"class {index}", [])


def fonts_for(text: str) -> list[str]:
    return [family for family in dict.fromkeys(map(_family_with, text)) if family]


def text_style(*needed: Sequence[str]) -> dict[str, Any]:
    """Matplotlib's text options for captions that need these families."""
    families = dict.fromkeys([_families()[0], *(family for some in needed for family in some)])
    return {"fontfamily": list(families), "parse_math": False}


@cache
def _family_with(character: str) -> str | None:
    if not character.isprintable():
        return None
    return next((family for family in _families() if ord(character) in _characters(family)), None)


@cache
def _families() -> list[str]:
    """The default family, then the others that are installed in a regular face."""
    regular = {
        font.name
        for font in font_manager.fontManager.ttflist
        if (font.style, font.weight) == ("normal", 400)
        # This one has a placeholder for every character.
        and not font.name.replace(" ", "").lstrip(".").startswith("LastResort")
    }
    return [FontProperties().get_name(), *sorted(regular)]


@cache
def _characters(family: str) -> frozenset[int]:
    font = font_manager.get_font(font_manager.findfont(FontProperties(family=[family])))
    return frozenset(font.get_charmap())
