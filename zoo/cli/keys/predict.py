"""The keys of `zoo predict`."""

from dataclasses import dataclass
from typing import Literal

from zoo.cli.keys import Device, Kernels, Precision
from zoo.cli.keys.trained import Trained
from zoo.cli.tasks import Data
from zoo.schema import Count, PathText, Share


@dataclass
class Keys(Trained):
    input: PathText | None
    out: PathText | None
    top_k: Count
    probabilities: bool
    threshold: Share | Literal["tuned"] | None
    tta: Literal["none", "flip"]
    embeddings: bool
    precision: Precision
    kernels: Kernels
    data: Data  # type: ignore[valid-type]
    trainer: Device
