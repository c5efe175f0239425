"""The data module of text classification."""

import logging
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning import LightningDataModule

from zoo.data.classes import class_targets, match_classes
from zoo.data.division import Division, Past, Pool
from zoo.data.identity import fingerprints
from zoo.data.text.batches import EvaluationBatches, TrainingBatches
from zoo.data.text.options import LabelledTextOptions
from zoo.data.text.sources import Opener, Texts, find_pools
from zoo.errors import UserError
from zoo.weights.transform import TextTransform
from zoo.weights.vocabulary import Vocabulary

log = logging.getLogger(__name__)


class TextSplit(NamedTuple):
    """`tokens` are the model's input, and `cut` counts the texts that were too long for it."""

    names: list[str]
    texts: list[str]
    tokens: list[np.ndarray]
    labels: np.ndarray
    cut: int


class LabelledTextData(LightningDataModule):
    """Texts with a class each, served as (padded tokens, labels) on the device.

    `options` are the fields of `LabelledTextOptions`. The `vocabulary` and the `classes` are the
    weights', or else come from the training split. `past` and `whole` are as in `Division`.
    `run` has the weights' own `data.*` keys.
    """

    def __init__(
        self,
        *,
        max_tokens: int,
        seed: int = 0,
        vocabulary: Vocabulary | None = None,
        classes: list[str] | None = None,
        past: Past | None = None,
        whole: bool | None = False,
        run: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.options = keys = LabelledTextOptions(**options)
        if keys.root is None:
            raise UserError("Give data.root=, a table of texts and labels or a folder of classes.")
        self._seed, self._start = seed, (0, 0)
        self._pools = _Pools(find_pools(Path(keys.root).expanduser(), keys, run or {}), classes)
        self.division = Division(self._pools, keys, str(keys.root), past, whole)
        self._splits: dict[str, TextSplit] = {}
        self._batches: TrainingBatches | None = None
        self.classes = self._pools.classes
        if len(self.classes) < 2:
            raise UserError(
                f"{keys.root} has one class, and training needs two. It was read as "
                f"{self.division['train'].account}."
            )
        if vocabulary:
            vocabulary.check_keys(keys.tokens, keys.lowercase)
        self.vocabulary = vocabulary or Vocabulary.learn(
            keys.tokens or "subwords",
            self._chosen("train").texts,
            keys.max_vocabulary,
            keys.lowercase is not False,
        )
        self._transform = TextTransform(self.vocabulary, max_tokens)

    def split(self, name: str) -> TextSplit:
        if name not in self._splits:
            texts, chosen = self._chosen(name), self.division[name]
            labels = self._pools[chosen.pool].targets[chosen.rows]
            tokens, cut = self._transform.encode(texts.texts)
            self._splits[name] = TextSplit(texts.names, texts.texts, tokens, labels, cut)
        return self._splits[name]

    def class_counts(self) -> list[int]:
        """The number of training texts of each class."""
        return np.bincount(self.split("train").labels, minlength=len(self.classes)).tolist()

    def describe(self, split: str | None = None) -> str:
        """How the data was read, for the start of a run: `split`, or else train and val."""
        splits = {name: self.split(name) for name in ([split] if split else ["train", "val"])}
        sizes = " and ".join(f"{len(part.labels):,} {name}" for name, part in splits.items())
        lines = [
            f"{self.options.root}: {sizes} texts in {len(self.classes):,} classes, with a "
            f"vocabulary of {len(self.vocabulary):,} {self.vocabulary.unit}",
            *(f"{name}: {self.division[name].account}" for name in splits),
            f"classes: {', '.join(self.classes[:20])}{', …' * (len(self.classes) > 20)}",
        ]
        if cut := sum(part.cut for part in splits.values()):
            lines.append(self._transform.describe_cut(cut))
        return "\n  ".join(lines)

    def state_dict(self) -> dict[str, Any]:
        return {"samples": self.division.record().to_dict()}

    def start_at(self, epoch: int, batch: int) -> None:
        """Make the next pass over the training loader begin at this batch of this epoch."""
        self._start = epoch, batch
        if self._batches is not None:
            self._batches.epoch, self._batches.first_batch = self._start

    def train_dataloader(self) -> TrainingBatches:
        split, size = self.split("train"), self.options.batch_size
        self._batches = TrainingBatches(
            split.tokens, split.labels, size, self._seed, *self._placement(), *self._start
        )
        return self._batches

    def val_dataloader(self) -> EvaluationBatches:
        return self.evaluation_loader("val")

    def test_dataloader(self) -> EvaluationBatches:
        return self.evaluation_loader("test")

    def evaluation_loader(self, name: str) -> EvaluationBatches:
        split, size = self.split(name), self.options.batch_size
        return EvaluationBatches(split.tokens, split.labels, size, *self._placement())

    def _chosen(self, name: str) -> Texts:
        chosen = self.division[name]
        return self._pools.texts[chosen.pool].take(chosen.rows)

    def _placement(self) -> tuple[torch.device, int, int]:
        if self.trainer is None:
            return torch.device("cpu"), 0, 1
        return self.trainer.strategy.root_device, self.trainer.global_rank, self.trainer.world_size


class _Pools(Mapping[str, Pool]):
    """Reads each pool when it is first needed, with labels that index `classes`."""

    def __init__(self, openers: Mapping[str, Opener], classes: list[str] | None) -> None:
        self.texts: dict[str, Texts] = {}
        self.classes = list(classes or ())
        self._openers = openers
        self._pools: dict[str, Pool] = {}
        if not self.classes:
            self[next(iter(openers))]

    def __iter__(self) -> Iterator[str]:
        return iter(self._openers)

    def __len__(self) -> int:
        return len(self._openers)

    def __contains__(self, name: object) -> bool:
        return name in self._openers

    def __getitem__(self, name: str) -> Pool:
        if name not in self._pools:
            self._pools[name] = self._read(name)
        return self._pools[name]

    def _read(self, name: str) -> Pool:
        found = self._openers[name](self.classes)
        names, values, labelled = class_targets(found.cells, self.classes)
        usable = labelled & np.array([bool(text.strip()) for text in found.texts])
        if not usable.any():
            raise UserError(f"No text has a label in {found.account}.")
        if left := np.count_nonzero(~usable):
            message = "Left out %d texts that are empty or have no label, first %s."
            log.warning(message, left, found.names[usable.argmin()])
        self.classes = self.classes or names
        labels = match_classes(names, self.classes, found.cells.origin)[values[usable]]
        texts = self.texts[name] = found.take(np.flatnonzero(usable))
        prints = fingerprints(map(_content, texts.texts))
        return Pool(
            labels, prints.copy, prints.copy, texts.names.__getitem__, texts.account, texts.groups
        )


def _content(text: str) -> bytes:
    """What copies of a text share, however they were saved. Checkpoints depend on it."""
    return " ".join(unicodedata.normalize("NFC", text).lower().split()).encode(errors="replace")
