"""What a task must say about its targets."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor, nn

from zoo.data.cells import Cells, Labels
from zoo.errors import UserError
from zoo.reports.tables import Cell
from zoo.training.settings import Objective

#: Columns with an entry for each evaluated sample.
Rows = Mapping[str, Tensor]
#: A header, and the rows under it.
Table = tuple[Sequence[str], Iterator[Sequence[Cell]]]
Criterion = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Columns:
    """The keys of `zoo predict` that shape its table."""

    top_k: int = 1
    probabilities: bool = False
    threshold: float | str | None = None


class Targets(nn.Module):
    """The loss, metrics, reports and predictions for the outputs that `names` lists.

    The constructor's other arguments are those that `state` gives, which travel with the weights.
    It is a module so that the loss's constants follow the model to its device.
    """

    #: Makes the targets of the labels as they were written.
    read: ClassVar["staticmethod[[Cells, Sequence[str]], Labels]"]
    #: What a model may end in, if it gives probabilities in place of logits.
    endings: ClassVar[tuple[str, ...]] = ()
    #: The name of the figure of the worst samples, and its title.
    worst: ClassVar[tuple[str, str]] = "worst", "The pictures of the highest loss"
    #: How many cells of a prediction the terminal shows.
    shown: ClassVar[int | None] = None
    weights: Tensor | None

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self.names = list(names)
        self.register_buffer("weights", None, persistent=False)

    @classmethod
    def from_training(cls, names: Sequence[str], training: np.ndarray) -> Self:
        """For a new run, whose training split has these targets."""
        return cls(names)

    def state(self) -> dict[str, Any]:
        """What was learned of the targets, as primitives."""
        raise NotImplementedError

    def initialise(self, head: nn.Module, training: np.ndarray) -> None:
        """Set a new head's starting point."""

    def loss(
        self, outputs: Tensor, targets: Tensor, objective: Objective, criterion: Criterion | None
    ) -> Tensor:
        """The mean over a training batch. It runs inside the CUDA graph."""
        raise NotImplementedError

    def running(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Means over a training batch to log beside the loss, likewise inside the graph."""
        return {}

    def rows(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """What to keep of each evaluated sample, "loss" among it. It does not wait for the GPU."""
        raise NotImplementedError

    def badness(self, rows: Rows) -> Tensor:
        """Orders the gallery of the worst samples. One with a negative value is never shown."""
        return rows["loss"]

    def metrics(self, rows: Rows) -> dict[str, float]:
        raise NotImplementedError

    def calibrate(self, rows: Rows) -> None:
        """Choose thresholds from a validation."""

    def tuned_metrics(self, rows: Rows) -> dict[str, float]:
        """The metrics at those thresholds, which mean something only on other samples."""
        return {}

    def figures(self, rows: Rows) -> dict[str, Figure]:
        raise NotImplementedError

    def tables(self, rows: Rows) -> dict[str, Table]:
        """The scores of each output, by the name of their file."""
        raise NotImplementedError

    def per_sample(self, rows: Rows) -> Table:
        """Each sample's truth and prediction, in the order of `rows`."""
        raise NotImplementedError

    def out_of_fold(self, rows: Rows) -> Table:
        """Likewise for a fold's validation."""
        return self.per_sample(rows)

    def truth(self, target: Tensor) -> str:
        """One sample's target, for a figure."""
        raise NotImplementedError

    def answer(self, values: Tensor) -> str:
        """One sample's prediction, for a figure."""
        raise NotImplementedError

    def values(self, outputs: Tensor) -> Tensor:
        """Probabilities, or numbers in the targets' units, in float64. They may be averaged."""
        raise NotImplementedError

    def predictions(self, values: Tensor, columns: Columns) -> Table:
        """The table of `zoo predict` for a batch of `values`, but for the samples' names."""
        raise NotImplementedError


def checked_loss(criterion: Criterion, outputs: Tensor, targets: Tensor) -> Tensor:
    loss = criterion(outputs, targets)
    if not isinstance(loss, Tensor) or loss.ndim:
        raise UserError("The loss must return one number, the mean over the batch.")
    return loss


def masked_loss(criterion: Criterion, outputs: Tensor, targets: Tensor, neutral: Tensor) -> Tensor:
    """A user's loss, in which a missing target reads as `neutral` and gives no gradient."""
    missing = targets.isnan()
    outputs = outputs.detach().where(missing, outputs)
    return checked_loss(criterion, outputs, neutral.detach().where(missing, targets))


def known_mean(losses: Tensor, targets: Tensor, dim: int | None = None) -> Tensor:
    """The mean of the losses whose target is not missing, and 0 where all are."""
    known = ~targets.isnan()
    return (losses * known).sum(dim) / known.sum(dim).clamp(min=1)


def chosen_thresholds(saved: list[float] | None, key: float | str, count: int) -> list[float]:
    """What `threshold=` means: a number for every output, or those that validation chose."""
    if not isinstance(key, str):
        return [key] * count
    if saved is None:
        raise UserError("These weights have no tuned threshold. Give threshold= a number.")
    return saved
