"""The settings of a training run that every task shares."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from zoo.schema import Checked, Count
from zoo.training.metrics import Metric
from zoo.training.settings import Amount, Average, Minutes, Optim, Seed


@dataclass(frozen=True)
class Recipe(Checked):
    """How a task trains. Evaluation reads only `dtype`.

    `optimizer` takes parameter groups and `lr`, and replaces the one that `optim` names.
    """

    optim: Optim = field(default_factory=Optim)
    average: Average = field(default_factory=Average)
    dtype: torch.dtype = torch.float32
    cuda_graph: bool = True
    compile: bool = False
    accumulate: Count = 1
    clip: Amount | None = None
    seed: Seed = 0
    early_stopping: Count | None = None
    checkpoint_minutes: Minutes = 10
    monitor: Metric | None = None
    optimizer: Callable[..., torch.optim.Optimizer] | None = None
