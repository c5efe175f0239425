"""A corpus as one array of token ids for each split."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from zoo.data.encoding import check_encoding
from zoo.data.split_names import SPLITS
from zoo.data.text.files import BLOCK, TextReader, find_splits
from zoo.errors import UserError
from zoo.weights.vocabulary import UNKNOWN, Lexicon, Vocabulary

log = logging.getLogger(__name__)

HELD_OUT_SHARE = 0.05
HELD_OUT_LIMIT = 1_000_000
# Penn Treebank's is 5%.
_LARGE_UNKNOWN_SHARE = 0.1


@dataclass(frozen=True)
class Corpus:
    """`splits` holds those of "train", "val" and "test" that exist, as ids into `vocabulary`.

    `account` says which files they came from.
    """

    name: str
    vocabulary: Vocabulary
    splits: dict[str, np.ndarray]
    account: str = ""

    def split(self, name: str) -> np.ndarray:
        if name not in self.splits:
            raise UserError(f"{self.name} has no {name} split. Add a file named {name}.txt.")
        if not len(self.splits[name]):
            raise UserError(f"The {name} split of {self.name} is empty. Give it more text.")
        return self.splits[name]

    def unknown_share(self, name: str) -> float:
        """The share of a split that is the unknown token. A large one flatters the perplexity."""
        ids, unknown = self.split(name), self.vocabulary.unknown
        return sum(int((ids[block] == unknown).sum()) for block in _blocks(ids)) / len(ids)


def read_corpus(
    root: str | Path | None,
    unit: str,
    *,
    vocabulary: Vocabulary | None = None,
    max_vocabulary: int | None = None,
    encoding: str | None = None,
    whole: bool = False,
) -> Corpus:
    """Read a file or a folder, or with no `root` the topics of Python's own help.

    Without a `vocabulary`, one is made from the training text. With `whole`, a lone file is not
    split: all of it serves as the validation text and as the test text.
    """
    check_encoding(encoding)
    lexicon = Lexicon(unit)
    name, splits, account = _number(root, lexicon, encoding)
    if whole and list(splits) == ["train"]:
        splits = dict.fromkeys(("val", "test"), splits["train"])
    elif "train" in splits and "val" not in splits:
        missing = " and ".join(key for key in ("val", "test") if key not in splits)
        splits, account = _hold_out(splits), f"{account}; {missing}: the end of the training text"
    corpus = Corpus(name, Vocabulary(unit, []), splits)
    tokens = lexicon.tokens
    if vocabulary is None:
        vocabulary = Vocabulary(unit, _known_tokens(corpus.split("train"), tokens, max_vocabulary))
    table = vocabulary.encode(tokens)
    splits = {key: _look_up(table, ids) for key, ids in splits.items()}
    corpus = Corpus(name, vocabulary, splits, account)
    for key in SPLITS:
        if len(splits.get(key, ())) and (share := corpus.unknown_share(key)) > _LARGE_UNKNOWN_SHARE:
            log.warning(
                "%.0f%% of the %s text is %s, which is easy to predict: it flatters perplexity.",
                *(100 * share, key, UNKNOWN),
            )
            break
    return corpus


def recover_vocabulary(
    saved: Mapping[str, Any] | None, root: str | Path | None, size: int
) -> Vocabulary:
    """The vocabulary of weights that know `size` tokens.

    awd-lstm-lm saves none. It numbers words by first appearance over all the splits of `root`.
    """
    if saved is not None:
        return Vocabulary.from_dict(saved)
    if root is None:
        raise UserError(
            "These weights come without a vocabulary. "
            "Set data.root to the folder of the corpus that they were trained on."
        )
    lexicon = Lexicon("words")
    _number(root, lexicon, None)
    if len(tokens := lexicon.tokens) != size:
        raise UserError(
            f"The weights know {size:,} words and {root} has {len(tokens):,}. They come without "
            "a vocabulary, so data.root must be the corpus that they were trained on."
        )
    return Vocabulary("words", tokens)


def _number(
    root: str | Path | None, lexicon: Lexicon, encoding: str | None
) -> tuple[str, dict[str, np.ndarray], str]:
    """The corpus's name, the ids of each split, and which files gave them."""
    if root is None:
        from pydoc_data.topics import topics

        return "Python's help topics", {"train": lexicon.number(topics.values())}, "train: built in"
    splits, accounts = {}, []
    for key, paths in find_splits(Path(root)).items():
        reader = TextReader(encoding)
        splits[key] = lexicon.number(reader.blocks(paths))
        files = f"{len(paths):,} documents" if paths[1:] else paths[0].name
        counts = reader.encodings.most_common()
        encodings = ", ".join(f"{n:,} in {name}" if counts[1:] else name for name, n in counts)
        accounts.append(f"{key}: {files} ({encodings})")
    return str(root), splits, "; ".join(accounts)


def _hold_out(splits: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Cut the missing splits from the end of the training text."""
    splits = dict(splits)
    size = min(int(len(splits["train"]) * HELD_OUT_SHARE), HELD_OUT_LIMIT)
    for name in ("test", "val"):
        if name not in splits:
            splits["train"], splits[name] = np.split(splits["train"], [len(splits["train"]) - size])
    return splits


def _known_tokens(train: np.ndarray, tokens: list[str], limit: int | None) -> list[str]:
    """The training text's tokens, or its most frequent ones, and the unknown token."""
    counts = np.zeros(len(tokens), np.int64)
    for block in _blocks(train):
        counts += np.bincount(train[block], minlength=len(tokens))
    frequent = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)][:limit]
    if UNKNOWN in (known := [tokens[index] for index in np.sort(frequent)]):
        return known
    room = None if limit is None else limit - 1
    return [*(tokens[index] for index in np.sort(frequent[:room])), UNKNOWN]


def _look_up(table: np.ndarray, ids: np.ndarray) -> np.ndarray:
    result = np.empty(len(ids), table.dtype)
    for block in _blocks(ids):
        result[block] = table.take(ids[block])
    return result


def _blocks(ids: np.ndarray) -> Iterator[slice]:
    # NumPy widens indices to 8 bytes, which is affordable only a block at a time.
    return (slice(start, start + BLOCK) for start in range(0, len(ids), BLOCK))
