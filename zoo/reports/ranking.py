"""How well scores rank the samples of a class above the others: AUC, AP and their curves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from matplotlib.figure import Figure
from torch import Tensor

from zoo.reports.names import caption, text_style

_MAX_CURVES = 10


@dataclass(frozen=True)
class Ranking:
    """At each distinct score, from the highest: the true and false positives down to it."""

    scores: Tensor
    true: Tensor
    false: Tensor

    @classmethod
    def of(cls, positive: Tensor, scores: Tensor) -> Self:
        scores, order = scores.double().sort(descending=True)
        distinct, counts = scores.unique_consecutive(return_counts=True)
        taken = counts.cumsum(0)
        true = positive[order].double().cumsum(0)[taken - 1]
        return cls(distinct, true, taken - true)

    @property
    def recall(self) -> Tensor:
        return self.true / self.true[-1]

    @property
    def precision(self) -> Tensor:
        return self.true / (self.true + self.false)

    def roc(self) -> tuple[Tensor, Tensor]:
        """The false and true positive rates, from the origin on."""
        return _from_zero(self.false / self.false[-1]), _from_zero(self.recall)

    def auc(self) -> float | None:
        """None unless there are both positives and negatives."""
        if not (self.true.any() and self.false.any()):
            return None
        false, true = self.roc()
        return float(torch.trapezoid(true, false))

    def average_precision(self) -> float | None:
        """None without a positive."""
        return float(_from_zero(self.recall).diff() @ self.precision) if self.true.any() else None

    def best_threshold(self, both_classes: bool = False) -> float:
        """The threshold of the best F1, halfway between two scores. With nothing to go by, 0.5.

        With `both_classes`, that is the mean of the positives' F1 and the negatives'.
        """
        if self.auc() is None:
            return 0.5
        errors = self.false + self.true[-1] - self.true
        merit = 2 * self.true / (2 * self.true + errors)
        if both_classes:
            rejected = self.false[-1] - self.false
            merit += 2 * rejected / (2 * rejected + errors)
        best = int(merit.argmax())
        return float(self.scores[best : best + 2].sum() / 2)


def mean_scores(rankings: Sequence[Ranking]) -> dict[str, float]:
    """`auc` and `map`: the means over the classes for which each is defined, if there are any."""
    scores = {
        "auc": [value for r in rankings if (value := r.auc()) is not None],
        "map": [value for r in rankings if (value := r.average_precision()) is not None],
    }
    return {name: sum(values) / len(values) for name, values in scores.items() if values}


def draw_curves(rankings: Mapping[int, Ranking], names: Sequence[str]) -> Figure:
    """The ROC and precision-recall curves of the ten commonest classes, given by their indices."""
    defined = [index for index, ranking in rankings.items() if ranking.auc() is not None]
    figure = Figure(figsize=(11, 5), layout="constrained")
    roc, precision = figure.subplots(1, 2)
    needed = []
    for index in sorted(defined, key=lambda i: -rankings[i].true[-1])[:_MAX_CURVES]:
        ranking, (name, fonts) = rankings[index], caption(names, index)
        needed.append(fonts)
        roc.plot(*ranking.roc(), label=f" {name}, AUC {ranking.auc():.3f}")
        steps = _from_zero(ranking.recall), torch.cat([ranking.precision[:1], ranking.precision])
        precision.step(*steps, label=f" {name}, AP {ranking.average_precision():.3f}")
    roc.plot([0, 1], [0, 1], ":", color="grey")
    roc.set(xlabel="False positive rate", ylabel="True positive rate")
    precision.set(xlabel="Recall", ylabel="Precision", ylim=(-0.05, 1.05))
    for axes, corner in ((roc, "lower right"), (precision, "best")) if needed else ():
        for text in axes.legend(fontsize=8, loc=corner).get_texts():
            text.update(text_style(*needed))
    return figure


def _from_zero(values: Tensor) -> Tensor:
    return torch.cat([values.new_zeros(1), values])
