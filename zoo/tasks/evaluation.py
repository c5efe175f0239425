"""Score an image model on a split, and keep what it made of each picture."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.data.images import ImageData
from zoo.data.images.sources.splits import ArraySplit
from zoo.reports.evaluation import PictureResults
from zoo.reports.gallery import Gallery
from zoo.tasks.classification import ClassificationTask
from zoo.tasks.full_batches import FullBatches
from zoo.training.lightning import run
from zoo.training.recipe import Recipe
from zoo.weights.preprocessing import Preprocessing

#: The default on a GPU, where a smaller batch leaves it waiting for the host.
GPU_BATCH_SIZE = 256


@dataclass(frozen=True)
class Evaluation:
    """The results over all ranks. `counts` are `class_counts`, and `seconds` include warming up."""

    metrics: dict[str, float]
    seconds: float
    counts: Tensor
    confusion: Tensor | None
    pictures: PictureResults
    gallery: Gallery


def evaluate_pictures(
    model: nn.Module,
    data: Any,
    classes: Sequence[str],
    preprocessing: Preprocessing,
    split: str,
    dtype: torch.dtype,
    trainer_options: Mapping[str, Any],
    as_in_training: bool = False,
) -> Evaluation:
    """`data` is an `ImageData`, or for the val and test splits any `LightningDataModule`.

    `as_in_training` picks cuDNN's algorithms as a run's validation does, to repeat its figures.
    Otherwise the start is quicker.
    """
    task = _Recording(model, Recipe(dtype=dtype), classes, preprocessing)
    if not as_in_training:
        task.model, trainer_options = FullBatches(model), {**trainer_options, "benchmark": False}
    ours = isinstance(data, ImageData)
    if ours:
        data.dtype = dtype
        data.val_dataloader = task.loader = partial(data.evaluation_loader, split)
    files = data.split(split) if ours else None
    if files is not None and not isinstance(files, ArraySplit):
        start = partial(data.start_evaluation, split)
        data.val_dataloader = partial(task.warm_up, start, min(len(files), data.options.batch_size))
    stage = "val" if ours else split
    metrics = run.evaluate(task, data, trainer_options, stage)

    rows = np.concatenate([rows for rows, _, _ in task.shares])
    samples = np.concatenate([samples for _, samples, _ in task.shares])
    path = str if files is None or isinstance(files, ArraySplit) else files.path
    labels, predicted, scores, losses = rows.T
    gallery = Gallery()
    for _, _, mistakes in task.shares:
        if mistakes:
            gallery.add(*mistakes)
    return Evaluation(
        {split + key.removeprefix(stage): value for key, value in metrics.items()},
        task.warming_seconds + task.evaluation_seconds,
        task.sums["classes"],
        task.sums.get("confusion"),
        PictureResults(
            labels.astype(int), predicted.astype(int), scores, losses, lambda i: path(samples[i])
        ),
        gallery,
    )


class _Recording(ClassificationTask):
    """Ends with each rank's `shares`: a row for each picture, their samples, and the mistakes."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.loader: Any = None
        self.warming_seconds = 0.0
        self.shares: list[tuple[np.ndarray, np.ndarray, list[Tensor]]] = []
        self._rows: list[Tensor] = []

    def warm_up(self, start_loader: Callable[[], Any], batch_size: int) -> Any:
        """The loader. On a GPU, a blank batch loads the kernels while that starts."""
        started = time.perf_counter()
        loader = start_loader()
        if self.device.type == "cuda":
            size = self.preprocessing.size
            blank = torch.zeros(
                batch_size, size, size, 3, device=self.device, dtype=self.recipe.dtype
            )
            labels = torch.zeros(batch_size, device=self.device, dtype=torch.int64)
            with torch.no_grad(), self.precision():
                self.eval().score(blank.permute(0, 3, 1, 2), labels)
            self._rows.clear()
            self._gallery = Gallery()
        self.warming_seconds += time.perf_counter() - started
        return loader

    def observe(self, images: Tensor, labels: Tensor, logits: Tensor) -> None:
        super().observe(images, labels, logits)
        scores, predicted = logits.softmax(1).amax(1), logits.argmax(1)
        losses = F.cross_entropy(logits, labels, reduction="none")
        self._rows.append(torch.stack([labels, predicted, scores, losses], 1))

    def on_validation_end(self) -> None:
        super().on_validation_end()
        rows = torch.cat(self._rows).cpu().numpy() if self._rows else np.empty((0, 4))
        samples = self.ranks.rank + self.ranks.size * np.arange(len(rows))
        if self.loader and len(rows):
            samples = np.concatenate(self.loader().served)
        self.shares = self.ranks.gather((rows, samples, self._gallery.mistakes()))

    def on_test_end(self) -> None:
        self.on_validation_end()
