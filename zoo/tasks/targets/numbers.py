"""One number or several for each sample."""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from statistics import fmean
from typing import Any, Self

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from zoo.data.numbers import number_targets
from zoo.errors import UserError
from zoo.reports.scatter import draw_scatter
from zoo.reports.tables import Cell
from zoo.tasks.targets.base import Columns, Criterion, Rows, Table, Targets, known_mean, masked_loss
from zoo.training.settings import Objective

_CAPTIONED = 3


class Numbers(Targets):
    """A sample's target has a number for each name, or NaN where that is not known.

    The network's outputs are standardised by the training split's `mean` and `std`, and the loss
    is their squared error. Everything that is reported is in the targets' own units, and is
    converted in float64: 16 bits could not tell the year 1990 from 1992.
    """

    read = staticmethod(number_targets)
    mean: Tensor
    std: Tensor

    def __init__(self, names: Sequence[str], mean: list[float], std: list[float]) -> None:
        super().__init__(names)
        for name, values in (("mean", mean), ("std", std)):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float64), persistent=False)

    @classmethod
    def from_training(cls, names: Sequence[str], training: np.ndarray) -> Self:
        columns = [column[~np.isnan(column)].astype(np.float64) for column in training.T]
        for name, column in zip(names, columns, strict=True):
            if not len(column) or column.min() == column.max():
                raise UserError(
                    f"The column '{name}' has {'one value' if len(column) else 'no value'} in the "
                    "training split, which leaves nothing to learn. Check data.label_column."
                )
        return cls(names, [float(c.mean()) for c in columns], [float(c.std()) for c in columns])

    def state(self) -> dict[str, Any]:
        return {"mean": self.mean.tolist(), "std": self.std.tolist()}

    def loss(
        self, outputs: Tensor, targets: Tensor, objective: Objective, criterion: Criterion | None
    ) -> Tensor:
        aims = self._standardised(targets)
        if criterion is not None:
            return masked_loss(criterion, outputs, aims, outputs)
        return known_mean((outputs - aims.nan_to_num()).square(), aims)

    def rows(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        losses = (outputs - self._standardised(targets).nan_to_num()).square()
        return {"loss": known_mean(losses, targets, 1), "label": targets, "outputs": outputs}

    def metrics(self, rows: Rows) -> dict[str, float]:
        """The plain means over the targets, as in scikit-learn."""
        scores = [_scores(*pair) for pair in self._pairs(rows) if len(pair[0])]
        return {name: fmean(score[name] for score in scores) for name in scores[0]}

    def figures(self, rows: Rows) -> dict[str, Figure]:
        return {"scatter": draw_scatter(self._pairs(rows), self.names)}

    def tables(self, rows: Rows) -> dict[str, Table]:
        def cells() -> Iterator[list[Cell]]:
            for name, (true, predicted) in zip(self.names, self._pairs(rows), strict=True):
                if len(true):
                    yield [name, len(true), *map(_cell, _scores(true, predicted).values())]

        return {"per_target": (("target", "count", "mae", "rmse", "r2", "baseline_rmse"), cells())}

    def per_sample(self, rows: Rows) -> Table:
        header = [prefix + name for name in self.names for prefix in ("true_", "predicted_")]
        paired = torch.stack([rows["label"].double(), self.values(rows["outputs"])], 2).flatten(1)
        return header, (list(map(_cell, row.tolist())) for row in paired)

    def truth(self, target: Tensor) -> str:
        shown = ("?" if value.isnan() else f"{value:.4g}" for value in target[:_CAPTIONED])
        return ", ".join(shown) + ", …" * (len(target) > _CAPTIONED)

    def answer(self, values: Tensor) -> str:
        return self.truth(values)

    def values(self, outputs: Tensor) -> Tensor:
        return outputs.double() * self.std.to(outputs.device) + self.mean.to(outputs.device)

    def predictions(self, values: Tensor, columns: Columns) -> Table:
        if columns.probabilities or columns.threshold is not None:
            raise UserError("These weights predict numbers. Leave out probabilities and threshold.")
        return self.names, (list(map(_cell, row)) for row in values.tolist())

    def _standardised(self, targets: Tensor) -> Tensor:
        return ((targets - self.mean) / self.std).float()

    def _pairs(self, rows: Rows) -> list[tuple[Tensor, Tensor]]:
        """Each target's true and predicted values, where it is known."""
        pairs = zip(rows["label"].double().T, self.values(rows["outputs"]).T, strict=True)
        return [(true[~true.isnan()], predicted[~true.isnan()]) for true, predicted in pairs]


def _scores(true: Tensor, predicted: Tensor) -> dict[str, float]:
    squared = float((predicted - true).square().mean())
    varies = true.min() < true.max()
    return {
        "mae": float((predicted - true).abs().mean()),
        "rmse": squared**0.5,
        "r2": 1 - squared / float(true.var(correction=0)) if varies else float(squared == 0),
        "baseline_rmse": float(true.std(correction=0)),
    }


def _cell(value: float) -> Cell:
    """Ten digits, where a float's six decimals would lose a small target."""
    return None if np.isnan(value) else Decimal(f"{value:.10g}")
