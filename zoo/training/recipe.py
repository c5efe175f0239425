"""The settings of a training run that every task shares."""

import math
from dataclasses import dataclass, field

import torch

from zoo.errors import UserError, unknown_name


@dataclass(frozen=True)
class Optim:
    """The optimiser and its schedule. `warmup` is a share of the run."""

    name: str = "sgd"
    lr: float = 0.1
    momentum: float = 0.9
    nesterov: bool = False
    weight_decay: float = 0.0
    decay_all: bool = False
    schedule: str = "cosine"
    warmup: float = 0.0
    backbone_lr_scale: float = 1.0

    def __post_init__(self) -> None:
        _check_choice("optim.name", self.name, ("sgd", "adamw"))
        _check_choice("optim.schedule", self.schedule, ("cosine", "linear", "constant"))
        for key in ("lr", "weight_decay", "backbone_lr_scale"):
            check_number(f"optim.{key}", getattr(self, key), 0)
        for key in ("momentum", "warmup"):
            check_number(f"optim.{key}", getattr(self, key), 0, below=1)


@dataclass(frozen=True)
class Average:
    """Weight averaging: an exponential one, or a plain one from the time validation stalls."""

    mode: str = "none"
    decay: float = 0.999
    patience: int = 5
    latest: float = 1.0
    every: int = 1

    def __post_init__(self) -> None:
        _check_choice("average.mode", self.mode, ("none", "ema", "plateau"))
        check_number("average.decay", self.decay, 0, below=1)
        check_number("average.patience", self.patience, 1, whole=True)
        check_number("average.latest", self.latest, 0)
        check_number("average.every", self.every, 1, whole=True)


@dataclass(frozen=True)
class Recipe:
    """How a task trains. Evaluation reads only `dtype`."""

    optim: Optim = field(default_factory=Optim)
    average: Average = field(default_factory=Average)
    dtype: torch.dtype = torch.float32
    cuda_graph: bool = True
    compile: bool = False
    accumulate: int = 1
    clip: float | None = None
    seed: int = 0
    early_stopping: int | None = None
    checkpoint_minutes: float = 10

    def __post_init__(self) -> None:
        check_number("trainer.accumulate_grad_batches", self.accumulate, 1, whole=True)
        check_number("trainer.gradient_clip_val", self.clip or 0, 0)
        check_number("seed", self.seed, 0, below=2**32, whole=True)
        check_number("checkpoint_minutes", self.checkpoint_minutes, 0)
        if self.early_stopping is not None:
            check_number("early_stopping", self.early_stopping, 1, whole=True)


def check_number(
    key: str, value: object, least: float, below: float = math.inf, whole: bool = False
) -> None:
    """Refuse a setting unless `least <= value < below`."""
    kinds = (int,) if whole else (int, float)
    if type(value) not in kinds or not least <= value < below:  # type: ignore[operator]
        kind = "a whole number" if whole else "a number"
        limit = f" and below {below}" if below < math.inf else ""
        raise UserError(f"{key} must be {kind} of at least {least}{limit}, not {value}.")


def _check_choice(key: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise unknown_name(key, str(value), choices)
