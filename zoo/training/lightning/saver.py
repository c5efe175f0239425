"""Decide when to write checkpoints, which one is best, and when to stop."""

import math
import signal
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer, callbacks

from zoo.errors import UserError
from zoo.signals import CLOSED_PIPE, STOP_SIGNALS, pipe_closed
from zoo.training.folder import checkpoint_file, write_config, write_metrics
from zoo.training.lightning.monitor import Monitor
from zoo.training.meter import Diverged
from zoo.training.task import Task
from zoo.weights.checkpoint import Checkpoint, write_checkpoint

# How long a signal waits for a validation to end. torchrun kills its ranks after 30 seconds.
_PATIENCE_SECONDS = 3.0


class Stopped(Exception):
    """A signal ended the run, after last.ckpt was saved."""

    def __init__(self, signal_number: int) -> None:
        self.status = 128 + signal_number


@dataclass(frozen=True)
class Best:
    step: int
    metrics: dict[str, float]


class Saver(callbacks.Checkpoint):
    """Writes last.ckpt after each validation, at a time interval and on a signal.

    Checkpoints are taken only between updates, so the task's position, and whether a validation is
    pending there, say all there is to say about the loop. Lightning calls a `Checkpoint` after the
    other callbacks, whose state `extras` gives. Only the first rank has a `folder`.

    It is `trainer.checkpoint_callback`, so it has what loggers and callbacks read of Lightning's.
    """

    save_top_k = 1

    def __init__(
        self,
        task: Task,
        folder: Path | None,
        template: Checkpoint,
        monitor: Monitor,
        extras: Callable[[], Mapping[str, Any]],
        best: Best | None,
    ) -> None:
        self.best = best
        self._task = task
        self._folder = folder
        self._template = template
        self._monitor = monitor
        self._extras = extras
        self._validated: list[int] = list((template.training or {}).get("validated", []))
        self._saved_step = task.position.step
        self._saved_at = time.monotonic()
        self._signal, self._signalled_at = 0, math.inf
        self._owed: tuple[str, ...] = ()
        self._handlers: dict[signal.Signals, Any] = {}

    @property
    def best_model_path(self) -> str:
        return str(checkpoint_file(self._folder, "best")) if self._folder and self.best else ""

    @property
    def best_model_score(self) -> torch.Tensor | None:
        return torch.tensor(self.best.metrics[self._task.monitor]) if self.best else None

    @property
    def last_model_path(self) -> str:
        return str(checkpoint_file(self._folder, "last")) if self._folder else ""

    @property
    def out_of_patience(self) -> bool:
        patience = self._task.recipe.early_stopping
        if patience is None or self.best is None:
            return False
        return sum(step > self.best.step for step in self._validated) >= patience

    def on_fit_start(self, trainer: Trainer, _: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            # Under nohup, a run is meant to outlast its terminal.
            ignored = [n for n in STOP_SIGNALS if signal.getsignal(n) == signal.SIG_IGN]
            heeded = (n for n in STOP_SIGNALS if n.name != "SIGHUP" or n not in ignored)
            self._handlers = {n: signal.signal(n, self._note_signal) for n in heeded}

    def restore_signals(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def on_train_start(self, trainer: Trainer, _: Any) -> None:
        if self._folder:
            write_config(self._folder, self._template.config)
        self._saved_at = time.monotonic()

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:  # type: ignore[override]
        if self._task.accumulating:
            return
        overdue = time.monotonic() - self._saved_at >= 60 * self._task.recipe.checkpoint_minutes
        number = self._signal or CLOSED_PIPE * pipe_closed.is_set()
        number, due = self._task.ranks.largest(number, int(overdue))
        if number or (due and self._saved_step != self._task.position.step):
            self._save("last")
        if number:
            self._stop(number)

    def on_validation_batch_start(self, trainer: Trainer, *_: Any) -> None:  # type: ignore[override]
        if time.monotonic() - self._signalled_at >= _PATIENCE_SECONDS:
            self._leave_validation(self._signal)

    def end_validation(self, *_: Any) -> None:
        """For `on_validation_epoch_end`, ahead of the callbacks that read the metrics there."""
        self._leave_validation(0)
        self._task.score_validation()

    def on_validation_end(self, trainer: Trainer, _: Any) -> None:
        task = self._task
        if not math.isfinite(task.metrics["val/loss"]):
            raise Diverged("the validation loss", task.position.step)
        if task.monitor not in task.metrics:
            raise UserError(
                f"{task.monitor} is undefined, since the validation split has no class or tag that "
                "is both present and absent. Check that split, or use monitor=val/loss."
            )
        self._validated.append(task.position.step)
        self._owed = ("last",)
        if self.best is None or self._merit(task.metrics) > self._merit(self.best.metrics):
            self.best, self._owed = Best(task.position.step, task.metrics), ("best", "last")
        if task.position.batch:
            self._save_owed()
        trainer.should_stop |= self.out_of_patience

    def on_train_epoch_end(self, trainer: Trainer, _: Any) -> None:
        """Callbacks such as `EarlyStopping` take in an epoch's validation only here."""
        self._save_owed()

    def on_train_end(self, trainer: Trainer, _: Any) -> None:
        if self._saved_step != self._task.position.step:
            self._save("last")
        self._finish()

    def _save_owed(self) -> None:
        names, self._owed = self._owed, ()
        if names:
            self._save(*names)

    def _leave_validation(self, number: int) -> None:
        """Every rank comes here once in a validation: at its end, or earlier with a signal."""
        if number := self._task.ranks.largest(number)[0]:
            self._task.abandon_validation()
            self._save("last", pending=True)
            self._stop(number)

    def _stop(self, number: int) -> None:
        self._finish()
        raise Stopped(number)

    def _finish(self) -> None:
        with suppress(OSError):
            self._monitor.finish(self.best.metrics if self.best else {})

    def _note_signal(self, number: int, _: Any) -> None:
        # Launchers repeat a terminal's Ctrl-C to their ranks, so only a lone one can tell a second.
        if number == self._signal == signal.SIGINT and self._task.ranks.size == 1:
            raise KeyboardInterrupt
        self._signal, self._signalled_at = number, min(self._signalled_at, time.monotonic())

    def _merit(self, metrics: dict[str, float]) -> tuple[float, float]:
        sign = 1 if self._task.higher_is_better else -1
        return sign * metrics[self._task.monitor], -metrics["val/loss"]

    def _save(self, *names: str, pending: bool = False) -> None:
        task = self._task
        self._monitor.flush()
        finite = [t.isfinite().all() for t in task.model.state_dict().values()]
        if task.ranks.largest(int(not torch.stack(finite).all()))[0]:
            raise Diverged("the weights", task.position.step)
        state = {**task.training_state(), **self._extras()}
        if pending:
            state["validation_pending"] = True
        if self._folder:
            state |= {"validated": self._validated, "best": self.best and vars(self.best)}
            checkpoint = replace(
                self._template,
                state_dict=task.evaluated_weights(),
                training=state,
                **task.describe(),
            )
            if "best" in names:
                task.report_best(self._folder)
            for name in names:
                write_checkpoint(checkpoint, checkpoint_file(self._folder, name))
            if self.best:
                write_metrics(self._folder, self.best.metrics)
            for logger in task.trainer.loggers:
                logger.after_save_checkpoint(self)  # type: ignore[arg-type]
        task.ranks.largest(0)  # No rank may exit before the files are whole.
        self._saved_step, self._saved_at = task.position.step, time.monotonic()
