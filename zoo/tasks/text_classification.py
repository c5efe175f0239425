"""A class for each text."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from zoo.data.text.batches import EvaluationBatches
from zoo.models.qrnn_classifier import QRNNClassifier
from zoo.tasks.prediction import Predicted
from zoo.tasks.supervised import SupervisedTask
from zoo.training.precision import autocast
from zoo.weights.embeddings import embedding

# So many texts are sorted by length together, and given back in their own order.
_TEXTS_AT_ONCE = 8192


class TextClassificationTask(SupervisedTask):
    """Trains on batches of (padded tokens, labels). The model brings its `vocabulary`."""

    model: QRNNClassifier
    unit = "texts"
    monitor = "val/top1"
    listing = "per_text.csv", "text"

    def backbone(self) -> Iterable[nn.Parameter]:
        """Each layer learns more slowly than the one above it (Howard and Ruder, 2018)."""
        for stack in (self.model.rnns, self.model.reverse_rnns):
            for depth, layer in enumerate(reversed(stack), 1):
                yield from [*layer.parameters()] * depth
        yield from [*self.model.encoder.parameters()] * (len(self.model.rnns) + 1)

    def describe(self) -> dict[str, Any]:
        vocabulary: Any = self.model.vocabulary
        return {**super().describe(), "vocabulary": vocabulary.to_dict()}


def predict(
    model: nn.Module,
    tokens: Sequence[np.ndarray],
    names: list[str],
    batch_size: int,
    device: torch.device,
    dtype: torch.dtype,
) -> Iterator[Predicted]:
    """The logits and the embedding of each text, in order."""
    with embedding(model.to(device)) as run:
        for start in range(0, len(names), _TEXTS_AT_ONCE):
            part = slice(start, start + _TEXTS_AT_ONCE)
            batches = EvaluationBatches(
                tokens[part], np.arange(len(names[part])), batch_size, device
            )
            with torch.no_grad(), autocast(device, dtype):
                results = [(*run(padded), rows) for padded, rows in batches]
            logits, features, rows = (
                torch.cat(parts).cpu() for parts in zip(*results, strict=True)
            )
            order = rows.argsort()
            yield Predicted(names[part], [logits[order].float()], features[order].float())
