"""Finding the files of a corpus, and reading them whatever saved them."""

import logging
import os
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from zoo.data.encoding import read_text
from zoo.data.listing import walk_files
from zoo.data.split_names import SPLITS, SplitName, are_paired, parse_split, split_named
from zoo.errors import UserError

logger = logging.getLogger(__name__)

BLOCK = 1 << 20

_TEXT_SUFFIXES = {"", ".txt", ".text", ".tokens", ".raw", ".md", ".markdown", ".rst"}
_NOTES = {"readme", "license", "licence", "copying", "notice"}


def find_splits(root: Path) -> dict[str, list[Path]]:
    """The files of each split under `root`. Where none is named train, the rest are its text."""
    if root.is_file():
        return {"train": [root]}
    if not root.is_dir():
        raise UserError(f"data.root={root} does not exist. Give a text file or a folder.")
    if not (texts := find_documents(root)):
        raise UserError(f"{root} has no .txt or .md files. Name one file as data.root.")
    within = {path: path.parts[len(root.parts) :] for path in texts}
    notes = [path for path in texts if len(within[path]) == 1 and path.stem.lower() in _NOTES]
    # A stable shuffle, so that the end that is held out is no one author or year.
    documents = sorted(
        set(texts).difference(notes) or notes,
        key=lambda path: (zlib.crc32(os.fsencode(os.sep.join(within[path]))), path),
    )
    entries: dict[str, list[Path]] = {}
    for path in documents:
        entries.setdefault(within[path][0], []).append(path)
    names = _split_entries(root, sorted(entries))
    splits = {split: entries.pop(name) for split, name in names.items()}
    left = {path for paths in entries.values() for path in paths}
    if left and "train" in splits:
        logger.warning("Left out %d files of no split, first %s.", len(left), min(left))
    elif left:
        splits = {"train": [path for path in documents if path in left], **splits}
    return splits


def find_documents(folder: Path) -> list[Path]:
    """The text files at any depth. A warning counts and names the others."""
    texts: list[Path] = []
    others: list[Path] = []
    for path in map(Path, sorted(entry.path for entry in walk_files(str(folder)))):
        (texts if _is_text(path) else others).append(path)
    if others:
        logger.warning(
            "Left out %d files of %s that are not plain text by their names, such as %s. To read "
            "one, end its name in .txt.",
            *(len(others), folder, ", ".join(path.name for path in others[:3])),
        )
    return texts


def read_document(path: Path, encoding: str | None) -> tuple[str, str]:
    """A file's text, composed and with "\\n" line ends, and its encoding."""
    text, encoding = read_text(path, encoding)
    if "\0" in text:
        raise UserError(f"{path} is not a text file: it holds zero bytes.")
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n")), encoding


class TextReader:
    """Reads files in `encoding`, or each in its own. `encodings` counts the files by encoding."""

    def __init__(self, encoding: str | None) -> None:
        self._encoding = encoding
        self.encodings = Counter[str]()

    def blocks(self, paths: list[Path]) -> Iterator[str]:
        """The text in blocks that end between words. Each document begins on a new line."""
        block = "\n"
        for path in paths:
            if not block.endswith("\n"):
                yield (block := "\n")
            text, encoding = read_document(path, self._encoding)
            self.encodings[encoding] += 1
            for block in cut_between_words(text, BLOCK):
                yield block


def cut_between_words(text: str, size: int) -> Iterator[str]:
    """Pieces of at least that `size`. Only a word of more than that is ever cut."""
    return (piece[0] for piece in re.finditer(rf"(?s).{{1,{size}}}\S{{0,{size}}}", text))


def _split_entries(root: Path, names: list[str]) -> dict[str, str]:
    """The file or folder of each split. Among many documents, the_last_train.txt is none."""
    named: dict[str, SplitName] = {}
    for name in names:
        bare = Path(name).stem if Path(name).suffix.lower() in _TEXT_SUFFIXES else name
        if parsed := parse_split(bare):
            named[name] = parsed
    titled = [name for name, parsed in named.items() if parsed.qualifiers]
    if titled and not are_paired(list(named.values())):
        plain = {name: parsed for name, parsed in named.items() if name not in titled}
        if 2 * len(named) < len(names):
            named = plain
        elif names[1:] and not any(parsed.split == "train" for parsed in plain.values()):
            # Where only the training text has a title, it makes no difference.
            for name in titled:
                if named[name].split != "train" or len(named) < len(names):
                    split = named[name].split
                    raise UserError(
                        f"Is {root / name} the {split} split, or a document with that word in its "
                        f"title? Rename it to {split}.txt, or move the documents into a folder "
                        "named train."
                    )
    found = {}
    for split in SPLITS:
        rivals = [name for name, parsed in named.items() if parsed.split == split]
        # train2.txt and eval.txt give way to train.txt and valid.txt.
        rivals = [name for name in rivals if _is_firm(named[name])] or rivals
        if rivals[1:]:
            raise UserError(
                f"{root} has more than one {split} file: {rivals[0]} and {rivals[1]}."
                f" Keep one, or move them into a folder named {split}."
            )
        if rivals:
            found[split] = rivals[0]
    return found


def _is_firm(parsed: SplitName) -> bool:
    return not parsed.loose and not any(map(str.isdecimal, parsed.qualifiers))


def _is_text(path: Path) -> bool:
    suffix = path.suffix.lower()
    return (suffix in _TEXT_SUFFIXES or bool(split_named(suffix))) and path.is_file()
