"""A corpus as one array of token ids for each split."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from zoo.data.digest import digest_of
from zoo.data.encoding import check_encoding
from zoo.data.identity import SampleRecord, fingerprints
from zoo.data.split_names import SPLITS
from zoo.data.text.files import BLOCK, TextReader, cut_between_words, find_splits
from zoo.data.text.passages import sample_passages, trained_tokens
from zoo.errors import UserError
from zoo.weights.vocabulary import UNKNOWN, USUAL_SIZES, Lexicon, Vocabulary

log = logging.getLogger(__name__)

HELD_OUT_SHARE = 0.05
HELD_OUT_LIMIT = 1_000_000
# Penn Treebank's is 5%.
_LARGE_UNKNOWN_SHARE = 0.1
# Characters at a time, for the tokenizer's threads to share.
_PIECE = 1000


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
        return _split(self.splits, name, self.name)

    def unknown_share(self, name: str) -> float:
        """The share of a split that is the unknown token. A large one flatters the perplexity."""
        ids, unknown = self.split(name), self.vocabulary.unknown
        return sum(int((ids[block] == unknown).sum()) for block in _blocks(ids)) / len(ids)

    @cached_property
    def digest(self) -> str:
        """Of the training and validation tokens."""
        return digest_of(self.split(name) for name in ("train", "val"))

    def record(self, earlier: SampleRecord | None = None) -> SampleRecord:
        """The passages that training on this meets, and the fingerprints of the other splits."""
        known = earlier.train if earlier else None
        passages = sample_passages(self.split("train"), self.vocabulary.unit, known)
        return SampleRecord(passages, self.fingerprint("val"), self.fingerprint("test"))

    def fingerprint(self, name: str) -> np.ndarray:
        """That of a whole split, if there is one."""
        splits = [self.splits[name]] if name in self.splits else []
        return fingerprints(ids.astype("<u4").tobytes() for ids in splits)

    def trained(self, name: str, passages: np.ndarray) -> np.ndarray | None:
        """The tokens that a held-out score leaves out, given the sample of trained `passages`."""
        ids = self.split(name)
        if name == "train" or not len(passages):
            return None
        if (trained := trained_tokens(ids, self.vocabulary.unit, passages)) is None:
            return None
        if trained.all():
            raise UserError(
                f"All the {name} text of {self.name} is also training text, so no score would be "
                "held out. Give other text, or remove the copies."
            )
        log.warning(
            "%s of the %s %s tokens of %s are in or beside passages that were trained on, and are "
            "left out of the score.",
            *(f"{trained.sum():,}", f"{len(ids):,}", name, self.name),
        )
        return trained

    def stand_ins(self) -> np.ndarray | None:
        """For each id, the one that training may put in its place, if `<unk>` needs teaching.

        New text has about as many unseen tokens as the training text has tokens that occur once.
        """
        unknown, counts = self.vocabulary.unknown, _count(self.split("train"), len(self.vocabulary))
        if unknown is None or counts[unknown]:
            return None
        return np.where(counts == 1, unknown, np.arange(len(counts)))


def read_corpus(
    root: str | Path | None,
    unit: str,
    *,
    vocabulary: Vocabulary | None = None,
    max_vocabulary: int | None = None,
    lowercase: bool = False,
    encoding: str | None = None,
    whole: bool = False,
) -> Corpus:
    """Read a file or a folder, or with no `root` the topics of Python's own help.

    Without a `vocabulary`, one is made from the training text. With `whole`, a lone file is not
    split: all of it serves as the validation text and as the test text.
    """
    check_encoding(encoding)
    lowercase = vocabulary.lowercase if vocabulary else lowercase
    lexicon = Lexicon(unit)
    # Subwords are learned from the training text alone, so their text is divided first.
    gather: Callable[[Iterable[str]], Any] = "".join if unit == "subwords" else lexicon.number
    name, splits, account = _read(
        root, encoding, lambda blocks: gather(map(str.lower, blocks) if lowercase else blocks)
    )
    if whole and list(splits) == ["train"]:
        splits = dict.fromkeys(("val", "test"), splits["train"])
    elif "train" in splits and "val" not in splits:
        missing = " and ".join(key for key in ("val", "test") if key not in splits)
        splits, account = _hold_out(splits), f"{account}; {missing}: the end of the training text"
    limit = max_vocabulary or USUAL_SIZES[unit]
    if unit == "subwords":
        vocabulary = vocabulary or Vocabulary.learn(
            unit, cut_between_words(_split(splits, "train", name), _PIECE), limit, lowercase
        )
        splits = {key: _encode(vocabulary, text) for key, text in splits.items()}
    else:
        tokens = lexicon.tokens
        vocabulary = vocabulary or Vocabulary(
            unit, _known_tokens(_split(splits, "train", name), tokens, limit), lowercase
        )
        table = vocabulary.encode(tokens)
        splits = {key: _look_up(table, ids) for key, ids in splits.items()}
    corpus = Corpus(name, vocabulary, splits, account)
    for key in SPLITS:
        if len(splits.get(key, ())) and (share := corpus.unknown_share(key)) > _LARGE_UNKNOWN_SHARE:
            log.warning(
                "%.0f%% of the %s text is %s, and perplexity does not ask which word that stands "
                "for. data.tokens=subwords has no unknown token.",
                *(100 * share, key, UNKNOWN),
            )
            break
    return corpus


def read_held_out(
    root: str | Path | None,
    split: str,
    vocabulary: Vocabulary,
    record: SampleRecord,
    encoding: str | None,
    whole: bool | None,
) -> tuple[np.ndarray, np.ndarray | None]:
    """The ids of a split, and which of them are not to be scored, given what was trained on.

    If `whole` is None, a lone file is scored whole unless it ends in the run's held-out text.
    """
    read = partial(read_corpus, root, vocabulary.unit, vocabulary=vocabulary, encoding=encoding)
    corpus = read(whole=bool(whole))
    if (
        whole is None
        and split != "train"
        and not record.holds(split, corpus.fingerprint(split)).any()
    ):
        corpus = read(whole=True)
    return corpus.split(split), corpus.trained(split, record.train)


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
    _read(root, None, lexicon.number)
    if len(tokens := lexicon.tokens) != size:
        raise UserError(
            f"The weights know {size:,} words and {root} has {len(tokens):,}. They come without "
            "a vocabulary, so data.root must be the corpus that they were trained on."
        )
    return Vocabulary("words", tokens)


def _read(
    root: str | Path | None, encoding: str | None, gather: Callable[[Iterable[str]], Any]
) -> tuple[str, dict[str, Any], str]:
    """The corpus's name, what `gather` makes of each split's text, and which files gave it."""
    if root is None:
        from pydoc_data.topics import topics

        return "Python's help topics", {"train": gather(topics.values())}, "train: built in"
    splits, accounts = {}, []
    for key, paths in find_splits(Path(root)).items():
        reader = TextReader(encoding)
        splits[key] = gather(reader.blocks(paths))
        files = f"{len(paths):,} documents" if paths[1:] else paths[0].name
        counts = reader.encodings.most_common()
        encodings = ", ".join(f"{n:,} in {name}" if counts[1:] else name for name, n in counts)
        accounts.append(f"{key}: {files} ({encodings})")
    return str(root), splits, "; ".join(accounts)


def _split(splits: Mapping[str, Any], name: str, corpus: str) -> Any:
    if name not in splits:
        raise UserError(f"{corpus} has no {name} split. Add a file named {name}.txt.")
    if not len(splits[name]):
        raise UserError(f"The {name} split of {corpus} is empty. Give it more text.")
    return splits[name]


def _hold_out(splits: dict[str, Any]) -> dict[str, Any]:
    """Cut the missing splits from the end of the training text."""
    splits = dict(splits)
    size = min(int(len(splits["train"]) * HELD_OUT_SHARE), HELD_OUT_LIMIT)
    for name in ("test", "val"):
        if name not in splits:
            train, cut = splits["train"], len(splits["train"]) - size
            splits["train"], splits[name] = train[:cut], train[cut:]
    return splits


def _known_tokens(train: np.ndarray, tokens: list[str], limit: int) -> list[str]:
    """The training text's tokens, or its most frequent ones, and the unknown token."""
    counts = _count(train, len(tokens))
    frequent = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)][:limit]
    if UNKNOWN in (known := [tokens[index] for index in np.sort(frequent)]):
        return known
    return [*(tokens[index] for index in np.sort(frequent[: limit - 1])), UNKNOWN]


def _count(ids: np.ndarray, size: int) -> np.ndarray:
    counts = np.zeros(size, np.int64)
    for block in _blocks(ids):
        counts += np.bincount(ids[block], minlength=size)
    return counts


def _encode(vocabulary: Vocabulary, text: str) -> np.ndarray:
    pieces = vocabulary.encode_texts(cut_between_words(text, _PIECE))
    return np.concatenate([vocabulary.encode([]), *pieces])


def _look_up(table: np.ndarray, ids: np.ndarray) -> np.ndarray:
    result = np.empty(len(ids), table.dtype)
    for block in _blocks(ids):
        result[block] = table.take(ids[block])
    return result


def _blocks(ids: np.ndarray) -> Iterator[slice]:
    # NumPy widens indices to 8 bytes, which is affordable only a block at a time.
    return (slice(start, start + BLOCK) for start in range(0, len(ids), BLOCK))
