"""TensorBoard as one of the trainer's loggers, and the services whose runs a resume continues."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger, MLFlowLogger, TensorBoardLogger, WandbLogger
from torch.utils.tensorboard.summary import hparams

# The argument by which each logger takes a run to go on with.
_RUN_ARGUMENT = {WandbLogger: "id", MLFlowLogger: "run_id"}


class Board(TensorBoardLogger):
    """Writes into the run folder itself, so that a resumed run draws one curve."""

    def __init__(self, folder: Path, first_step: int) -> None:
        # Points that a killed run logged after its checkpoint give way to the new ones.
        super().__init__(folder, name="", version="", purge_step=first_step, flush_secs=10)
        self._first_step = first_step

    def show_settings(self, settings: Mapping[str, Any], tags: Iterable[str]) -> None:
        # add_hparams would open a second run, with a single point for each metric.
        plain = {k: v if isinstance(v, int | float) else str(v) for k, v in settings.items()}
        for summary in hparams(plain, dict.fromkeys(tags, 0.0)):
            self.experiment._get_file_writer().add_summary(summary, self._first_step)

    def save(self) -> None:
        """config.yaml takes the place of hparams.yaml."""


@contextmanager
def quiet_writer() -> Iterator[None]:
    """TensorBoard's thread hands a failed write to its caller, and would print a traceback too."""
    report = threading.excepthook

    def hook(failure: threading.ExceptHookArgs) -> None:
        in_writer = type(failure.thread).__module__.startswith("tensorboard.")
        if not (in_writer and isinstance(failure.exc_value, OSError)):
            report(failure)

    threading.excepthook = hook
    try:
        yield
    finally:
        threading.excepthook = report


def run_ids(loggers: Iterable[Logger]) -> dict[str, str]:
    return {
        kind.__name__: str(logger.version)
        for logger in loggers
        for kind in _RUN_ARGUMENT
        if isinstance(logger, kind)
    }


def close(loggers: Iterable[Logger]) -> None:
    """Lightning leaves wandb's run open, and the next job of a sweep would go on with it."""
    for logger in loggers:
        if isinstance(logger, WandbLogger):
            logger.experiment.finish()


def continuing(target: Any, runs: Mapping[str, str]) -> dict[str, Any]:
    """The arguments that have a logger of the class `target` go on with its run among `runs`."""
    return {
        argument: runs[kind.__name__]
        for kind, argument in _RUN_ARGUMENT.items()
        if kind.__name__ in runs and isinstance(target, type) and issubclass(target, kind)
    }
