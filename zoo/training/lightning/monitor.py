"""Show a run in the terminal, in TensorBoard and to the trainer's other loggers."""

import logging
import sys
import time
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from tqdm import tqdm

from zoo.training.lightning.loggers import Board
from zoo.training.meter import Reading
from zoo.training.metrics import format_metrics
from zoo.training.task import Task

log = logging.getLogger(__name__)

_BAR = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} steps{postfix}, {remaining} left"
_SECONDS_BETWEEN_PICTURES = 60


class Monitor(Callback):
    """Reads the task's meter one interval late, so that the GPU always has work queued.

    Every rank reads it, to notice a divergence together. Only the first has a `board`.
    """

    def __init__(
        self,
        task: Task,
        board: Board | None,
        settings: Mapping[str, Any],
        every: int | None,
        show_bar: bool,
    ) -> None:
        self._task = task
        self._best_tag = f"{task.monitor}_best"
        self._board = board
        self._settings = settings
        self._every = every
        self._show_bar = show_bar and board is not None
        self._pending: tuple[Reading, float] | None = None
        self._bar: tqdm | None = None
        self._drawn_at = time.monotonic()
        self._drawn_step = self._scored_step = -1

    def on_train_start(self, trainer: Trainer, _: Any) -> None:
        task = self._task
        longest = 50 if task.device.type == "cuda" else 10
        self._every = self._every or min(max(task.total_steps // 100, 1), longest)
        trainer.log_every_n_steps = self._every  # type: ignore[attr-defined]
        if self._board:
            tags = (self._best_tag, task.monitor, "val/loss", "train/loss")
            self._board.show_settings(self._settings, tags)
        if self._show_bar:
            self._bar = tqdm(
                total=task.total_steps,
                initial=task.position.step,
                desc=self._epoch_label(task.position.step + 1),
                bar_format=_BAR,
                mininterval=0.2 if sys.stderr.isatty() else 10,
                maxinterval=30,
                leave=False,
                dynamic_ncols=True,
            )

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:  # type: ignore[override]
        task = self._task
        if task.accumulating:
            return
        assert self._every
        if task.position.step % self._every == 0 or task.position.step == 1:
            self._take(running=True)
            if task.device.type == "cpu":
                self._report()
        if self._bar:
            if self._bar.n == self._bar.initial:
                self._bar.unpause()  # The first step's autotuning says nothing of the time left.
            self._bar.set_description_str(self._epoch_label(task.position.step), refresh=False)
            self._bar.update()

    def flush(self) -> None:
        """Report everything so far. Raises if training has diverged."""
        self._take(running=False)
        self._report()

    def on_validation_start(self, trainer: Trainer, _: Any) -> None:
        self.flush()

    def on_validation_epoch_end(self, trainer: Trainer, _: Any) -> None:
        if self._bar:
            self._bar.clear()  # What callbacks print next would join its line.

    def on_validation_end(self, trainer: Trainer, _: Any) -> None:
        task = self._task
        self._scored_step = task.position.step
        log.info(
            "%s: %s",
            self._epoch_label(task.position.step),
            format_metrics(task.metrics, task.monitor),
        )
        if self._board:
            for tag, text in task.texts().items():
                # TensorBoard reads Markdown, in which an indented block stays as it is.
                block = "\n".join(f"    {line}" for line in text.splitlines())
                self._board.experiment.add_text(tag, block, self._scored_step)
        if time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_PICTURES:
            self._draw()

    def finish(self, best: Mapping[str, float]) -> None:
        """Write the last pictures and the score of best.ckpt, before the loggers are closed."""
        self._draw()
        if best:
            self._write({self._best_tag: best[self._task.monitor]}, self._task.position.step)

    def close(self) -> None:
        if self._bar:
            self._bar.close()

    def _take(self, running: bool) -> None:
        reading = self._task.stepper.meter.take(self._task.position.step, running)
        self._report()
        self._pending = (reading, self._task.rate) if reading else None

    def _report(self) -> None:
        if self._pending is None:
            return
        (reading, rate), self._pending = self._pending, None
        figures = reading.figures()
        speed = figures.pop("throughput")
        scalars = {f"train/{name}": value for name, value in {**figures, "lr": rate}.items()}
        scalars[f"train/{self._task.unit}_per_second"] = speed
        if self._task.device.type == "cuda":
            scalars["train/gpu_memory_gb"] = torch.cuda.memory_reserved() / 1e9
        # `self.log` would file these under the present step, and keep one reading of two.
        self._task.trainer.callback_metrics.update({k: torch.tensor(v) for k, v in scalars.items()})
        self._write(scalars, reading.step)
        if self._bar:
            text = f"loss {figures['loss']:.3f}, {speed:,.0f} {self._task.unit}/s"
            self._bar.set_postfix_str(text, refresh=False)

    def _write(self, scalars: Mapping[str, float], step: int) -> None:
        epoch = (step - 1) // self._task.epoch_steps
        for logger in self._task.trainer.loggers:
            logger.log_metrics({**scalars, "epoch": epoch}, step)
            logger.save()

    def _draw(self) -> None:
        if self._board and self._drawn_step < self._scored_step:
            for tag, figure in self._task.pictures().items():
                self._board.experiment.add_figure(tag, figure, self._scored_step, close=False)
            self._drawn_step, self._drawn_at = self._scored_step, time.monotonic()

    def _epoch_label(self, step: int) -> str:
        epoch, epochs = (-(-n // self._task.epoch_steps) for n in (step, self._task.total_steps))
        return f"Epoch {epoch}/{epochs}"
