"""The encoding of a label table or a text."""

import codecs
import io
from pathlib import Path
from typing import Any

from zoo.errors import UserError

# A few short labels don't tell one code page from another, so the rest are named and not guessed.
_WIDE = [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]
_CANDIDATES = ("ascii", "utf-8", "utf-8-sig", *_WIDE, "cp1252")


def read_text(path: Path, encoding: str | None) -> tuple[str, str]:
    """A file's text, and Python's name for its encoding."""
    import chardet

    try:
        data = path.read_bytes()
        if not encoding:
            options: Any = {"include_encodings": _CANDIDATES, "no_match_encoding": "utf-8"}
            encoding = chardet.detect(data, max_bytes=len(data) + 1, **options)["encoding"]
            if encoding and codecs.lookup(encoding).name == "cp1252" and _mostly_utf_8(data):
                encoding = "utf-8"  # Its stray byte is then named, and the rest is not garbled.
        encoding = codecs.lookup(encoding or "utf-8").name
        return data.decode(encoding).removeprefix("\ufeff"), encoding
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path}, line {line}: this is not {encoding}. Name its encoding with data.encoding,"
            " such as cp1251 or shift_jis, or save it as UTF-8."
        ) from error


def check_encoding(name: str | None) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), "utf-8" if name is None else name)
    except (LookupError, ValueError):
        raise UserError(
            f"data.encoding={name} is no encoding. Give one such as utf-8, cp1251 or shift_jis."
        ) from None


def _mostly_utf_8(data: bytes) -> bool:
    valid = data.decode("utf-8", "ignore")
    size = len(valid.encode())
    return size - len(valid) > len(data) - size
