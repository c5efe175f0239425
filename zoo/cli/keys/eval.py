"""The keys of `zoo eval`."""

from dataclasses import dataclass
from typing import Literal

from zoo.cli.keys import Kernels, Placement, Precision
from zoo.cli.keys.trained import Trained
from zoo.cli.tasks import Data
from zoo.schema import PathText


@dataclass
class Keys(Trained):
    split: Literal["train", "val", "test"]
    whole: bool | None
    out: PathText | None
    precision: Precision
    kernels: Kernels
    data: Data  # type: ignore[valid-type]
    trainer: Placement
