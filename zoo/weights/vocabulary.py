"""From text to token ids and back."""

import sys
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np

from zoo.errors import UserError, unknown_name

UNITS = ("chars", "words")
UNKNOWN = "<unk>"
END_OF_LINE = "<eos>"


class Vocabulary:
    """The tokens that a model knows, in the order of their ids. `unit` is "chars" or "words"."""

    def __init__(self, unit: str, tokens: Sequence[str]) -> None:
        self.unit = unit
        self.tokens = list(tokens)
        self._ids = {token: index for index, token in enumerate(self.tokens)}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Vocabulary":
        return cls(saved["unit"], saved["tokens"])

    def to_dict(self) -> dict[str, Any]:
        """The primitives that a checkpoint holds."""
        return {"unit": self.unit, "tokens": self.tokens}

    def __len__(self) -> int:
        return len(self.tokens)

    def __contains__(self, token: str) -> bool:
        return token in self._ids

    @property
    def unknown(self) -> int | None:
        """The unknown token's id. Only awd-lstm-lm's vocabularies can lack one."""
        return self._ids.get(UNKNOWN)

    @property
    def start(self) -> int:
        """The token taken to come before a text: the end of a line."""
        return self._ids.get("\n" if self.unit == "chars" else END_OF_LINE, self.unknown or 0)

    def split(self, text: str) -> list[str]:
        """The tokens of a piece of text, whose last line is left open."""
        text = unicodedata.normalize("NFC", text.replace("\r\n", "\n"))
        return list(text) if self.unit == "chars" else _words(text)

    def encode(self, tokens: Sequence[str]) -> np.ndarray:
        """The ids of `tokens`, in the narrowest dtype that holds any id."""
        ids = [self._ids.get(token, self.unknown) for token in tokens]
        if None in ids:
            raise UserError(
                f"The vocabulary has neither '{tokens[ids.index(None)]}' nor {UNKNOWN}."
            )
        return np.array(ids, _id_dtype(len(self)))

    def decode(self, ids: Iterable[int]) -> str:
        tokens = (self.tokens[index] for index in ids)
        if self.unit == "chars":
            return "".join(tokens)
        return "\n".join(line.strip() for line in " ".join(tokens).split(END_OF_LINE))


class Lexicon:
    """Numbers tokens in the order of their first appearance, over any number of texts."""

    def __init__(self, unit: str) -> None:
        if unit not in UNITS:
            raise unknown_name("data.tokens", str(unit), UNITS)
        self.unit = unit
        self._ids: defaultdict[str, int] = defaultdict(count().__next__)
        self._by_code_point = np.full(sys.maxunicode + 1, -1, np.int32)

    @property
    def tokens(self) -> list[str]:
        return list(self._ids)

    def number(self, blocks: Iterable[str]) -> np.ndarray:
        """The ids of a whole text. In words, its last line is closed like the others."""
        parts, block = [np.zeros(0, np.uint8)], "\n"
        for block in blocks:
            parts.append(self._number_block(block))
        if self.unit == "words" and not block.endswith("\n"):
            parts.append(self._number_block("\n"))
        return np.concatenate(parts)

    def _number_block(self, text: str) -> np.ndarray:
        if self.unit == "words":
            ids = np.fromiter(map(self._ids.__getitem__, _words(text)), np.int32)
        else:
            points = np.frombuffer(text.encode("utf-32-le"), np.uint32)
            ids = self._by_code_point.take(points)
            if (new := points[ids < 0]).size:
                for point in dict.fromkeys(new.tolist()):
                    self._by_code_point[point] = self._ids[chr(point)]
                ids = self._by_code_point.take(points)
        return ids.astype(_id_dtype(len(self._ids)))


def _words(text: str) -> list[str]:
    return text.replace("\n", f" {END_OF_LINE} ").split()


def _id_dtype(size: int) -> np.dtype:
    return np.min_scalar_type(max(size - 1, 0))
