"""The `optim`, `loss` and `average` sections of a run, which are checked without torch."""

from dataclasses import dataclass
from typing import Annotated, Literal

from zoo.errors import UserError
from zoo.schema import CONFIGURED, Checked, Count, Range, Share, configured

# The limits keep each setting finite in float32.
Amount = Annotated[float, Range(0, 10**6)]
Fraction = Annotated[float, Range(0, below=1)]
Minutes = Annotated[float, Range(0)]
Seed = Annotated[int, Range(0, below=2**32)]
_Weight = Annotated[float, Range(above=0, most=10**6)]


@dataclass(frozen=True)
class Optim(Checked):
    """The optimiser and its schedule. `warmup` and `milestones` are shares of the run."""

    prefix = "optim."

    name: Literal["sgd", "adamw", "muon"] = "sgd"
    lr: Amount = 0.1
    momentum: Fraction = 0.9
    nesterov: bool = False
    weight_decay: Amount = 0.0
    decay_all: bool = False
    schedule: Literal["cosine", "linear", "constant", "step"] = "cosine"
    warmup: Fraction = 0.0
    #: None leaves it to the command, which chooses it to suit the weights.
    backbone_lr_scale: Amount | None = 1.0
    betas: list[Fraction] | None = None
    milestones: list[Fraction] | None = None
    gamma: Share | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.betas is not None and (self.name == "sgd" or len(self.betas) != 2):
            raise UserError("optim.betas takes two numbers, and needs optim.name=adamw or muon.")
        for key in ("milestones", "gamma"):
            if getattr(self, key) is not None and self.schedule != "step":
                raise UserError(f"optim.{key} needs optim.schedule=step.")
        if self.milestones == []:
            raise UserError("optim.milestones is empty. Use optim.schedule=constant.")


@dataclass(frozen=True)
@configured("train", "loss")
class Objective(Checked):
    """The training loss. `mixup` and `cutmix` are the alphas of their distributions."""

    prefix = "loss."

    label_smoothing: Fraction = CONFIGURED
    mixup: Amount = CONFIGURED
    cutmix: Amount = CONFIGURED
    aux_weight: Amount = CONFIGURED
    class_weights: list[_Weight] | Literal["balanced"] | None = CONFIGURED


@dataclass(frozen=True)
@configured("train", "average")
class Average(Checked):
    """Weight averaging: an exponential one, or a plain one from the time validation stalls."""

    prefix = "average."

    mode: Literal["none", "ema", "plateau"] = CONFIGURED
    decay: Fraction = CONFIGURED
    patience: Count = CONFIGURED
    latest: Amount = CONFIGURED
    every: Count = CONFIGURED
