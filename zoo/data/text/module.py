"""The data module of the language task."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule

from zoo.data.identity import SampleRecord
from zoo.data.rules import RULES, Rules
from zoo.data.text.corpus import read_corpus
from zoo.data.text.options import TextOptions
from zoo.data.text.streams import EvaluationStream, TrainingStreams
from zoo.errors import UserError
from zoo.weights.vocabulary import Vocabulary


class TextData(LightningDataModule):
    """A corpus for truncated backpropagation. `configs/data/text.yaml` describes the arguments.

    `vocabulary`, `record` and `rules` are a checkpoint's, where training goes on from it.
    """

    def __init__(
        self,
        root: str | Path | None = None,
        tokens: str | None = None,
        batch_size: int = TextOptions.batch_size,
        steps: int = TextOptions.steps,
        max_vocabulary: int | None = None,
        encoding: str | None = None,
        vocabulary: Vocabulary | None = None,
        lowercase: bool | None = None,
        record: SampleRecord | None = None,
        rules: Rules = RULES,
    ) -> None:
        super().__init__()
        TextOptions(root, tokens, batch_size, steps, max_vocabulary, encoding, lowercase)  # type: ignore[arg-type]
        if vocabulary:
            vocabulary.check_keys(tokens, lowercase)
        self.corpus = read_corpus(
            root,
            vocabulary.unit if vocabulary else tokens or "chars",
            vocabulary=vocabulary,
            max_vocabulary=max_vocabulary,
            lowercase=bool(lowercase),
            encoding=encoding,
        )
        self.vocabulary = self.corpus.vocabulary
        self._stand_ins = self.corpus.stand_ins() if rules.stand_ins else None
        self.batch_size = batch_size
        self.steps = steps
        self._streams = self._cut_streams(torch.device("cpu"), 0, 1)
        self._record = self.corpus.record(record) if rules.passages else SampleRecord()
        self._left_out: dict[str, np.ndarray | None] = {}
        self._evaluation_stream("val")

    def describe(self) -> str:
        """How the corpus was read, for the start of a run."""
        splits = self.corpus.splits
        counts = ", ".join(
            f"{len(splits[k]):,} {k}" for k in ("train", "val", "test") if k in splits
        )
        share = self.corpus.unknown_share("val")
        lacks = f", which lacks {share:.1%} of val" if share else ""
        return (
            f"{self.corpus.name}: {counts} {self.vocabulary.unit}; "
            f"a vocabulary of {len(self.vocabulary):,}{lacks}\n  {self.corpus.account}"
        )

    def state_dict(self) -> dict[str, Any]:
        samples = self._record.to_dict() if self._record else None
        return {"digest": self.corpus.digest, "samples": samples}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("digest") not in (None, self.corpus.digest):
            raise UserError(
                f"The text of {self.corpus.name} differs from this run's, so its splits would move."
                " Restore it, or start a new run with weights=."
            )

    def start_at(self, epoch: int, batch: int) -> None:
        """Make the next pass over the training loader begin at this batch of this epoch."""
        self._streams.epoch, self._streams.first_batch = epoch, batch

    def train_dataloader(self) -> TrainingStreams:
        position = self._streams.epoch, self._streams.first_batch
        self._streams = self._cut_streams(*self._placement())
        self.start_at(*position)
        return self._streams

    def val_dataloader(self) -> EvaluationStream:
        return self._evaluation_stream("val")

    def test_dataloader(self) -> EvaluationStream:
        return self._evaluation_stream("test")

    def _placement(self) -> tuple[torch.device, int, int]:
        if self.trainer is None:
            return torch.device("cpu"), 0, 1
        return self.trainer.strategy.root_device, self.trainer.global_rank, self.trainer.world_size

    def _cut_streams(self, device: torch.device, rank: int, world_size: int) -> TrainingStreams:
        ids = self.corpus.split("train")
        streams = TrainingStreams(ids, self.batch_size, self.steps, device, rank, world_size)
        streams.stand_ins = self._stand_ins
        if not len(streams):
            raise UserError(
                f"{self.corpus.name} leaves {len(ids):,} {self.vocabulary.unit} to train on, and "
                f"one batch needs {world_size * self.batch_size * self.steps + 1:,}. "
                "Use more text, or lower data.batch_size or data.steps."
            )
        return streams

    def _evaluation_stream(self, split: str) -> EvaluationStream:
        # Sharing the stream out would cut the state's context, and so change the perplexity.
        device, rank, _ = self._placement()
        ids = self.corpus.split(split)
        if split not in self._left_out:
            self._left_out[split] = self.corpus.trained(split, self._record.train)
        mine = ids if rank == 0 else ids[:0]
        return EvaluationStream(mine, self.vocabulary, device, self._left_out[split])
