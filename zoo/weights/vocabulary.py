"""From text to token ids and back. A vocabulary travels with the weights."""

import json
import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count, islice
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from zoo.errors import UserError, unknown_name

UNITS = ("chars", "words", "subwords")
#: The largest vocabulary of each unit, unless `data.max_vocabulary` says otherwise.
USUAL_SIZES = {"chars": 300_000, "words": 300_000, "subwords": 16_000}
UNKNOWN = "<unk>"
END_OF_LINE = "<eos>"
_BYTES = 256
_TEXTS_AT_ONCE = 4096


class Vocabulary:
    """The tokens that a model knows, in the order of their ids. `unit` is "chars" or "words".

    With `lowercase`, every text is put into lower case first.
    """

    def __init__(self, unit: str, tokens: Sequence[str], lowercase: bool = False) -> None:
        self.unit = unit
        self.tokens = list(tokens)
        self.lowercase = lowercase
        self._ids = {token: index for index, token in enumerate(self.tokens)}

    @staticmethod
    def from_dict(saved: Mapping[str, Any]) -> "Vocabulary":
        lowercase = saved.get("lowercase", False)
        if saved["unit"] == "subwords":
            return Subwords(saved["tokens"], saved["merges"], lowercase)
        return Vocabulary(saved["unit"], saved["tokens"], lowercase)

    @staticmethod
    def learn(unit: str, texts: Iterable[str], limit: int | None, lowercase: bool) -> "Vocabulary":
        """From the training `texts`. What occurs in them only once gets no token of its own."""
        limit, blank = limit or USUAL_SIZES[unit], Vocabulary(unit, [], lowercase)
        if unit == "subwords":
            return Subwords.train(map(blank.normalise, texts), limit, lowercase)
        counts = Counter(token for text in texts for token in blank.split(text))
        known = [token for token, n in counts.most_common() if n > 1 and token != UNKNOWN]
        return Vocabulary(unit, [*known[: limit - 1], UNKNOWN], lowercase)

    def to_dict(self) -> dict[str, Any]:
        """The primitives that a checkpoint holds."""
        case = {"lowercase": True} if self.lowercase else {}
        return {"unit": self.unit, "tokens": self.tokens, **case}

    def __len__(self) -> int:
        return len(self.tokens)

    def __contains__(self, token: str) -> bool:
        return token in self._ids

    @property
    def unknown(self) -> int | None:
        """The unknown token's id. Subwords need none, and awd-lstm-lm's words may lack one."""
        return self._ids.get(UNKNOWN)

    @property
    def start(self) -> int:
        """The token taken to come before a text: the end of a line."""
        return self._ids.get("\n" if self.unit == "chars" else END_OF_LINE, self.unknown or 0)

    def check_keys(self, tokens: str | None, lowercase: bool | None) -> None:
        """Refuse `data.*` keys that would read a text otherwise than these weights do."""
        if tokens not in (None, self.unit):
            raise UserError(f"These weights were trained on {self.unit}. Leave out data.tokens.")
        if lowercase not in (None, self.lowercase):
            raise UserError("The weights' vocabulary settles the case. Leave out data.lowercase.")

    def normalise(self, text: str) -> str:
        text = unicodedata.normalize("NFC", text.replace("\r\n", "\n"))
        return text.lower() if self.lowercase else text

    def split(self, text: str) -> list[str]:
        """The tokens of a piece of text, whose last line is left open."""
        text = self.normalise(text)
        return list(text) if self.unit == "chars" else _words(text)

    def encode(self, tokens: Sequence[str]) -> np.ndarray:
        """The ids of `tokens`, in the narrowest dtype that holds any id."""
        ids = [self._ids.get(token, self.unknown) for token in tokens]
        if None in ids:
            raise UserError(
                f"The vocabulary has neither '{tokens[ids.index(None)]}' nor {UNKNOWN}."
            )
        return np.array(ids, _id_dtype(len(self)))

    def encode_texts(self, texts: Iterable[str]) -> Iterator[np.ndarray]:
        """The ids of each text."""
        return (self.encode(self.split(text)) for text in texts)

    def decode(self, ids: Iterable[int]) -> str:
        tokens = (self.tokens[index] for index in ids)
        if self.unit == "chars":
            return "".join(tokens)
        return "\n".join(line.strip() for line in " ".join(tokens).split(END_OF_LINE))


class Subwords(Vocabulary):
    """Byte-level byte-pair encoding, which spells any text and so has no unknown token."""

    def __init__(
        self, tokens: Sequence[str], merges: Sequence[Sequence[str]], lowercase: bool
    ) -> None:
        super().__init__("subwords", tokens, lowercase)
        self._merges = [(first, second) for first, second in merges]
        self._tokenizer = _byte_level(models.BPE(self._ids, self._merges))

    @classmethod
    def train(cls, texts: Iterable[str], size: int, lowercase: bool) -> "Subwords":
        if size < _BYTES:
            raise UserError(f"Subwords start from {_BYTES} bytes. Raise data.max_vocabulary.")
        tokenizer, alphabet = _byte_level(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=size, min_frequency=2, initial_alphabet=alphabet, show_progress=False
        )
        tokenizer.train_from_iterator(texts, trainer)
        model = json.loads(tokenizer.to_str())["model"]
        return cls(sorted(model["vocab"], key=model["vocab"].get), model["merges"], lowercase)

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "merges": [list(pair) for pair in self._merges]}

    @property
    def start(self) -> int:
        return self._ids[self.split("\n")[0]]

    def split(self, text: str) -> list[str]:
        return self._tokenizer.encode(self.normalise(text)).tokens

    def encode_texts(self, texts: Iterable[str]) -> Iterator[np.ndarray]:
        rest, dtype = map(self.normalise, texts), _id_dtype(len(self))
        while batch := list(islice(rest, _TEXTS_AT_ONCE)):
            for encoding in self._tokenizer.encode_batch_fast(batch):
                yield np.array(encoding.ids, dtype)

    def decode(self, ids: Iterable[int]) -> str:
        return self._tokenizer.decode(list(map(int, ids)))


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


def _byte_level(model: models.BPE) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _words(text: str) -> list[str]:
    return text.replace("\n", f" {END_OF_LINE} ").split()


def _id_dtype(size: int) -> np.dtype:
    return np.min_scalar_type(max(size - 1, 0))
