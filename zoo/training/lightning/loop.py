"""Make Lightning's loop follow a task's own position. All use of its private API is here.

A replayed graph calls no optimiser that Lightning could count, and Lightning's own resume replays
the start of an epoch.
"""

import random
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, Protocol

import lightning
import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.loops import _TrainingEpochLoop
from lightning.pytorch.trainer import call

from zoo.errors import UserError
from zoo.training.task import Task

# What we replace or call, by its path from the trainer. Replacing one that is gone does nothing.
_PRIVATE = (
    "_default_root_dir",
    "_val_check_time_interval",
    "_signal_connector.register_signal_handlers",
    "fit_loop._can_stop_early",
    *(
        f"fit_loop.epoch_loop.{name}"
        for name in (
            *("global_step", "done", "on_run_start", "val_loop", "batch_progress.increment_by"),
            *("_batches_that_stepped", "_should_check_val_fx", "_broadcast_sigterm_tensor"),
        )
    ),
)


class Data(Protocol):
    """A data module whose training batches depend only on the epoch and their index."""

    trainer: Any

    def start_at(self, epoch: int, batch: int) -> None: ...
    def train_dataloader(self) -> Any: ...
    def val_dataloader(self) -> Any: ...
    def test_dataloader(self) -> Any: ...
    def teardown(self, stage: str) -> None: ...


def follow(trainer: Trainer, task: Task, step_hooks: bool, pending: bool, own_data: bool) -> None:
    """Have `trainer.fit` go on from `task.position`, and the task take the steps.

    With `step_hooks` it calls the callbacks' hooks inside a step. `pending` means that a validation
    is owed at that position. `own_data` is a user's, which cannot start in the middle of an epoch.
    """
    task.take_over(partial(call._call_callback_hooks, trainer) if step_hooks else None)
    trainer.fit_loop.epoch_loop = _EpochLoop(trainer, task, pending, own_data)
    # The validation at an epoch's end belongs to that epoch.
    unfinished = pending and not task.position.batch
    trainer.fit_loop.epoch_progress.increment_by(task.position.epoch - unfinished)


def set_root(trainer: Trainer, folder: Path) -> None:
    trainer._default_root_dir = str(folder)  # type: ignore[attr-defined]


def check_lightning(trainer: Trainer) -> None:
    for path in _PRIVATE:
        try:
            attrgetter(path)(trainer)
        except AttributeError:
            raise UserError(
                f"Lightning {lightning.__version__} has no Trainer.{path}, which fusezoo needs. "
                "Upgrade fusezoo, or run: pip install 'lightning==2.6.*'"
            ) from None


def leave_signals_alone(trainer: Trainer) -> None:
    """Lightning's handler would ignore SIGTERM in evaluation, and save nothing in training."""
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]


class _EpochLoop(_TrainingEpochLoop):
    def __init__(self, trainer: Trainer, task: Task, pending: bool, own_data: bool) -> None:
        super().__init__(trainer, trainer.min_steps, trainer.max_steps)
        self._task = task
        self._pending = pending
        self._own_data = own_data
        self._started = self._validation_due = False

    @property
    def global_step(self) -> int:
        # Lightning would not enter a run that has taken its last step, but is not yet validated.
        return self._task.position.step - self._pending

    @property
    def _batches_that_stepped(self) -> int:
        """The step that loggers are given."""
        return self._task.position.step

    @_batches_that_stepped.setter
    def _batches_that_stepped(self, _: int) -> None:
        pass

    @property
    def done(self) -> bool:
        return not self._task.accumulating and super().done

    def on_run_start(self, data_fetcher: Any) -> None:
        task = self._task
        done = 0 if self._started else task.position.batch
        if self._own_data:
            self._replay(data_fetcher, done)
        if self._pending and not done:
            done = task.epoch_batches
        self.batch_progress.increment_by(done)
        if not self._started:
            self.batch_progress.total.ready = (
                task.position.epoch * task.epoch_batches + task.position.batch
            )
        if not self._own_data:
            super().on_run_start(data_fetcher)
        self._started = True
        if self._pending:
            self._pending = False
            self.trainer.validating = True
            self.val_loop.run()
            self.trainer.training = True

    def _replay(self, data_fetcher: Any, batches: int) -> None:
        """Start a user's loader from this epoch's seed, and drop the batches that were trained."""
        seed = self._task.reseed(-1)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        if not self.trainer.current_epoch:
            iter(data_fetcher)  # Lightning starts the later epochs anew by itself.
        super().on_run_start(data_fetcher)
        for _ in range(batches):
            next(data_fetcher)

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        """Validate only between updates, and always after the last one."""
        due = super()._should_check_val_fx(data_fetcher)
        if self.trainer._val_check_time_interval is not None:  # type: ignore[attr-defined]
            # Each rank has its own clock.
            due = bool(self._task.ranks.largest(int(due))[0])
        self._validation_due |= due
        if self._task.accumulating:
            return False
        due, self._validation_due = self._validation_due, False
        stopping = self.trainer.should_stop and self.trainer.fit_loop._can_stop_early
        return due or ((stopping or self._task.finished) and self.trainer.enable_validation)

    def _broadcast_sigterm_tensor(self) -> None:
        """Lightning would wait for the GPU here at every step. `Saver` agrees on signals."""


class Feed(LightningDataModule):
    """Hands Lightning the batches of `data`, from the task's position on."""

    def __init__(self, data: Data, task: Task) -> None:
        self._data = data
        self._task = task
        super().__init__()

    def __getattr__(self, name: str) -> Any:
        """Callbacks find the data's own attributes, such as `classes`, on `trainer.datamodule`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._data, name)

    def setup(self, stage: str) -> None:
        self._data.trainer = self.trainer

    def teardown(self, stage: str) -> None:
        self._data.teardown(stage)

    def train_dataloader(self) -> "Batches":
        loader = self._data.train_dataloader()

        def remainder() -> Iterator[Any]:
            self._data.start_at(self._task.position.epoch, self._task.position.batch)
            yield from loader

        return Batches(len(loader), remainder)

    def val_dataloader(self) -> "Batches":
        return for_scoring(self._data.val_dataloader(), self._task)

    def test_dataloader(self) -> "Batches":
        return for_scoring(self._data.test_dataloader(), self._task)


class Batches:
    def __init__(self, length: int, iterate: Callable[[], Iterator[Any]]) -> None:
        self._length = length
        self._iterate = iterate

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return self._iterate()


def for_scoring(loader: Any, task: Task) -> Batches:
    """Tells the task each batch's samples, where the loader lists those so far in `served`.

    A rank with no samples gets one empty batch, or it would skip summing the metrics.
    """

    def batches() -> Iterator[Any]:
        for batch in loader:
            if hasattr(loader, "served"):
                task.tally.keep(sample=torch.as_tensor(loader.served[-1]))
            yield batch

    return Batches(len(loader), batches) if len(loader) else Batches(1, lambda: iter([()]))
