"""Score a task on one split, on one rank or several."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer

from zoo.data.images import ImageData
from zoo.data.images.sources.splits import ArraySplit, Split
from zoo.tasks.full_batches import FullBatches
from zoo.tasks.images import ImageTask
from zoo.training.lightning.loop import Batches, for_scoring
from zoo.training.lightning.trainer import build_trainer, running
from zoo.training.task import Task

#: The default on a GPU, where a smaller batch leaves it waiting for the host.
GPU_BATCH_SIZE = 256


@dataclass(frozen=True)
class Evaluation:
    """The results over all ranks. `name` names a sample, and `seconds` include warming up.

    `validated` means that the weights and thresholds were chosen on some of these samples.
    """

    task: Task
    metrics: dict[str, float]
    seconds: float
    name: Callable[[int], str]
    validated: bool = False


class Loaded(LightningDataModule):
    """Serves the sized iterable of batches that `load` gives for the trainer's device and rank.

    A loader may list the samples of each batch so far in `served`. Otherwise they are taken to be
    dealt out in turn among the ranks. It is closed afterwards, if it can be.
    """

    def __init__(self, task: Task, load: Callable[[Trainer], Any]) -> None:
        super().__init__()
        self.allow_zero_length_dataloader_with_multiple_devices = True
        self.seconds = 0.0
        self._task, self._load = task, load
        self._loader: Any = None

    def val_dataloader(self) -> Batches:
        assert self.trainer
        started = time.perf_counter()
        self._loader = self._load(self.trainer)
        self.seconds = time.perf_counter() - started
        return for_scoring(self._loader, self._task)

    def test_dataloader(self) -> Batches:
        return self.val_dataloader()

    def teardown(self, stage: str) -> None:
        if hasattr(self._loader, "close"):
            self._loader.close()


def evaluate(
    task: Task,
    data: LightningDataModule,
    split: str,
    trainer_options: Mapping[str, Any],
    name: Callable[[int], str] = str,
) -> Evaluation:
    """Score the test loader of `data` for that split, and its validation loader for the others."""
    trainer = build_trainer(trainer_options)
    task.take_over()
    with running(trainer):
        score = trainer.test if split == "test" else trainer.validate
        score(task, datamodule=data, verbose=False)
    metrics = {f"{split}/{key.partition('/')[2]}": value for key, value in task.metrics.items()}
    loading = data.seconds if isinstance(data, Loaded) else 0
    return Evaluation(task, metrics, loading + task.evaluation_seconds, name)


def evaluate_pictures(
    task: ImageTask,
    data: Any,
    split: str,
    trainer_options: Mapping[str, Any],
    as_in_training: bool = False,
) -> Evaluation:
    """`data` is an `ImageData`, or for the val and test splits any `LightningDataModule`.

    `as_in_training` picks cuDNN's algorithms as a run's validation does, to repeat its figures.
    Otherwise the start is quicker.
    """
    if not as_in_training:
        task.model = FullBatches(task.model)
        trainer_options = {**trainer_options, "benchmark": False}
    if not isinstance(data, ImageData):
        return evaluate(task, data, split, trainer_options)
    data.dtype, files = task.recipe.dtype, data.split(split)

    def load(trainer: Trainer) -> Any:
        data.trainer = trainer
        loader = data.start_evaluation(split)
        if task.device.type == "cuda" and not isinstance(files, ArraySplit):
            _warm_up(task, min(len(files), data.options.batch))
        return loader

    return evaluate(task, Loaded(task, load), split, trainer_options, sample_names(files))


def sample_names(split: Split) -> Callable[[int], str]:
    """Pictures without files are numbered."""
    return str if isinstance(split, ArraySplit) else split.path


def _warm_up(task: ImageTask, batch_size: int) -> None:
    """A blank batch loads the kernels while the loader starts."""
    shape = batch_size, *task.preprocessing.shape, 3
    blank = torch.zeros(shape, device=task.device, dtype=task.recipe.dtype)
    with torch.no_grad(), task.precision():
        task.eval()(blank.permute(0, 3, 1, 2))
