"""Train or evaluate a task, in one process or as one rank of several."""

import errno
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ProgressBar
from lightning.pytorch.loggers import Logger, MLFlowLogger
from lightning.pytorch.loggers.logger import DummyLogger

from zoo.errors import UserError
from zoo.ops.runtime.backend import describe_kernels
from zoo.training.folder import checkpoint_file, write_metrics
from zoo.training.lightning.callbacks import States, Watch, keep_checkpoints_apart, step_hooks
from zoo.training.lightning.loggers import Board, close, quiet_writer, run_ids
from zoo.training.lightning.loop import Data, Feed, follow, set_root
from zoo.training.lightning.monitor import Monitor
from zoo.training.lightning.saver import Best, Saver, Stopped
from zoo.training.lightning.trainer import running
from zoo.training.precision import precision_name
from zoo.training.sync_bn import synchronise_batch_norm
from zoo.training.task import Task
from zoo.weights.checkpoint import Checkpoint, read_checkpoint
from zoo.weights.files import DamagedFile

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """How a run ended. `status` is 0, or 128 plus the number of the signal that stopped it."""

    best: Best | None
    status: int = 0
    stopped_early: bool = False


def train(
    trainer: Trainer,
    task: Task,
    data: Data | LightningDataModule,
    folder: Path | None,
    template: Checkpoint,
    settings: Mapping[str, Any],
    callbacks: Mapping[str, Callback] | None = None,
    loggers: Sequence[Logger] = (),
) -> Outcome:
    """Fit `task`, and write the run into `folder`, which only the first rank needs for a new run.

    `template` holds the fields that all the run's checkpoints share, and its `training` state if
    the run resumes. `settings` are the hyperparameters that the loggers show. `callbacks`, by
    their keys, and `loggers` are the user's.
    """
    options, saved, callbacks = template.config["trainer"], template.training or {}, callbacks or {}
    best = None
    if saved:
        task.resume(saved)
        best = _saved_best(folder)
    if not trainer.is_global_zero:
        folder = None
    pending = saved.get("validation_pending", False)
    board = Board(folder, task.position.step + 1) if folder else None
    show_bar = not any(isinstance(callback, ProgressBar) for callback in callbacks.values())
    show_bar &= options["enable_progress_bar"]
    monitor = Monitor(task, board, settings, options["log_every_n_steps"], show_bar)
    fed = _fed(data, task)
    states = States({**callbacks, "data": fed})

    def extras() -> dict[str, Any]:
        found = {"states": states.gather(trainer, task), "loggers": folder and run_ids(loggers)}
        return {name: value for name, value in found.items() if value}

    def begin(*_: Any) -> None:
        task.restore()
        states.restore(trainer, task, saved.get("states", {}))
        for logger in loggers:
            # MLflow refuses another value for a parameter that its run already has.
            if not (
                isinstance(logger, MLFlowLogger) and "MLFlowLogger" in saved.get("loggers", ())
            ):
                logger.log_hyperparams({k: v for k, v in settings.items() if k[0].islower()})

    saver = Saver(task, folder, template, monitor, extras, best)
    if folder and best:
        write_metrics(folder, best.metrics)
    stopped = saver.out_of_patience or _callback_stopped(callbacks, saved)
    if stopped or (_past_limits(trainer, task) and not pending):
        return Outcome(best, stopped_early=stopped)

    if options["sync_batchnorm"] and trainer.world_size > 1:
        synchronise_batch_norm(task.model, trainer.strategy.root_device)
    _describe(trainer, task)
    if folder:
        set_root(trainer, folder)
        keep_checkpoints_apart(callbacks, folder)
    trainer.loggers = [*loggers, board or DummyLogger()]
    # `begin` is first, so that a resume that is refused has changed nothing.
    watch = [Watch(task)] if callbacks else []
    first = LambdaCallback(on_train_start=begin, on_validation_epoch_end=saver.end_validation)
    given = [first, *trainer.callbacks, *callbacks.values()]  # type: ignore[attr-defined]
    trainer.callbacks = [*given, *watch, monitor, saver]  # type: ignore[attr-defined]
    follow(trainer, task, bool(step_hooks(callbacks.values())), pending, own_data=fed is data)
    try:
        with running(trainer), quiet_writer():
            trainer.fit(task, datamodule=fed)
    except Stopped as stop:
        return Outcome(saver.best, stop.status)
    except ValueError as error:
        if "more than 1 value per channel" not in str(error):
            raise
        raise UserError(
            "BN cannot train on one value a channel. Raise data.batch_size or data.image_size, "
            "or use frozen_bn=true."
        ) from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        saved_any = folder and checkpoint_file(folder, "last").exists()
        raise UserError(
            f"Cannot write the logs of {folder}: {error.strerror}. Make room or raise the limit, "
            + (f"then use resume={folder}." if saved_any else "and start again.")
        ) from None
    finally:
        saver.restore_signals()
        monitor.close()
        close(loggers)
    stopped = saver.out_of_patience or any(map(_has_stopped, callbacks.values()))
    return Outcome(saver.best, stopped_early=stopped and not task.finished)


def _fed(data: Any, task: Task) -> LightningDataModule:
    return Feed(data, task) if hasattr(data, "start_at") else data


def _describe(trainer: Trainer, task: Task) -> None:
    device = trainer.strategy.root_device
    graphs = "on" if task.recipe.cuda_graph and device.type == "cuda" else "off"
    ranks = f" × {trainer.world_size} ranks" if trainer.world_size > 1 else ""
    precision = precision_name(task.recipe.dtype)
    log.info("Device: %s%s, %s, CUDA graphs %s", device.type, ranks, precision, graphs)
    log.info("%s", describe_kernels(device))
    if task.recipe.optimizer:
        log.info("Optimiser: yours steps outside the CUDA graph, which is slower than ours.")


def _saved_best(folder: Path | None) -> Best | None:
    """best.ckpt speaks for itself: a run killed between two writes has an older last.ckpt."""
    if folder is None or not (file := checkpoint_file(folder, "best")).exists():
        return None
    try:
        return Best(**(read_checkpoint(file).training or {})["best"])
    except DamagedFile:
        log.warning("%s is damaged. The next validation will replace it.", file)
        return None


def _callback_stopped(callbacks: Mapping[str, Callback], saved: Mapping[str, Any]) -> bool:
    """Whether the resumed run had used up the patience that an `EarlyStopping` now has."""
    states = saved.get("states", {})
    return any(
        isinstance(callback, EarlyStopping)
        and states.get(key, {}).get("state", {}).get("wait_count", 0) >= max(callback.patience, 1)
        for key, callback in callbacks.items()
    )


def _has_stopped(callback: Callback) -> bool:
    return isinstance(callback, EarlyStopping) and callback.wait_count >= max(callback.patience, 1)


def _past_limits(trainer: Trainer, task: Task) -> bool:
    epochs = trainer.max_epochs or -1
    return 0 < epochs <= task.position.epoch or 0 < trainer.max_steps <= task.position.step
