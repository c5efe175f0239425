"""Build Lightning's `Trainer` from the `trainer.*` keys."""

import logging
import signal
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from zoo.errors import UserError
from zoo.training.distributed import RANK_LOST, GraphedDDP
from zoo.training.lightning.loop import check_lightning, leave_signals_alone
from zoo.training.lightning.placement import placement
from zoo.training.lightning.saver import Stopped

# Lightning's arguments that the task, the monitor or the strategy carries out in its place.
_OURS = (
    *("accelerator", "devices", "num_nodes", "strategy", "sync_batchnorm"),
    *("accumulate_grad_batches", "gradient_clip_val", "enable_progress_bar", "log_every_n_steps"),
)


def build_trainer(options: Mapping[str, Any]) -> Trainer:
    """A trainer with no callbacks of ours yet. An option that is None is left to its default."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for name in ("profilers", "callbacks.early_stopping"):
        logging.getLogger(f"lightning.pytorch.{name}").setLevel(logging.INFO)

    passed_on = {k: v for k, v in options.items() if k not in _OURS and v is not None}
    passed_on.setdefault("benchmark", not options.get("deterministic"))
    if "check_val_every_n_epoch" in options and "val_check_interval" in passed_on:
        # With None, the interval counts batches across epochs.
        passed_on["check_val_every_n_epoch"] = options["check_val_every_n_epoch"]
    try:
        for key in passed_on.keys() & {"max_time", "val_check_interval"}:
            if isinstance(passed_on[key], dict):
                passed_on[key] = _duration(key, passed_on[key])
        if isinstance(passed_on.get("max_time"), int | float):
            passed_on["max_time"] = timedelta(seconds=passed_on["max_time"])
        with _without_tips():
            trainer = Trainer(
                **passed_on,
                **placement(options),
                logger=False,
                enable_checkpointing=False,
                enable_model_summary=False,
                enable_progress_bar=False,
                num_sanity_val_steps=0,
                inference_mode=False,
                enable_autolog_hparams=False,
            )
    except UserError:
        raise
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise UserError(f"Lightning refuses the trainer.* keys: {error}") from None
    check_lightning(trainer)
    leave_signals_alone(trainer)
    return trainer


@contextmanager
def running(trainer: Trainer) -> Iterator[None]:
    """Wrap a call of `trainer`, so that its ranks part in good order however it ends."""
    strategy = trainer.strategy
    healthy = False
    try:
        with _without_tips():
            yield
        healthy = True
    except Stopped:
        healthy = True
        raise
    except SystemExit as stop:
        if not isinstance(stop.__context__, KeyboardInterrupt):
            raise
        # Lightning has turned Ctrl-C into the status 1, and deafened the process to another.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        raise stop.__context__ from None
    except MisconfigurationException as error:
        raise UserError(f"Lightning refuses the settings: {error}") from None
    except ModuleNotFoundError as error:
        raise UserError(f"A package is missing: {' '.join(str(error).split())}") from error
    except ValueError as error:
        if "`val_check_interval`" not in str(error):
            raise
        raise UserError(
            f"trainer.val_check_interval is more than an epoch's {trainer.num_training_batches} "
            "batches. Lower it, or count across epochs with trainer.check_val_every_n_epoch=null."
        ) from None
    except RuntimeError as error:
        if str(error).startswith("Early stopping conditioned on"):
            raise UserError(str(error)) from None
        lifeline = strategy.lifeline if isinstance(strategy, GraphedDDP) else None
        if lifeline and lifeline.lost.wait(1):
            raise UserError(RANK_LOST) from None
        raise
    finally:
        if isinstance(strategy, GraphedDDP):
            strategy.leave(healthy)


def _duration(key: str, parts: Mapping[str, Any]) -> timedelta:
    try:
        if (duration := timedelta(**parts)) > timedelta():
            return duration
    except (TypeError, ValueError, OverflowError):
        pass
    raise UserError(f"trainer.{key}={parts} is no length of time. Write it like {{hours:2}}.")


@contextmanager
def _without_tips() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", message=".*LeafSpec.*")
        warnings.filterwarnings("ignore", message="Using ModelCheckpoint with manual optimization")
        yield
