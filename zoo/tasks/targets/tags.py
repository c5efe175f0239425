"""Any number of tags for each sample."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn

from zoo.data.tags import tag_targets
from zoo.reports.names import caption
from zoo.reports.ranking import Ranking, draw_curves, mean_scores
from zoo.reports.scores import macro_f1
from zoo.reports.tables import Cell
from zoo.tasks.targets.base import (
    Columns,
    Criterion,
    Rows,
    Table,
    Targets,
    chosen_thresholds,
    known_mean,
    masked_loss,
)
from zoo.training.settings import Objective

_CAPTION_LENGTH = 25


class Tags(Targets):
    """A sample's target has 1 or 0 for each tag, or NaN where that is not known."""

    read = staticmethod(tag_targets)
    endings = ("sigmoid",)
    shown = 1

    def __init__(self, names: Sequence[str], thresholds: list[float] | None = None) -> None:
        super().__init__(names)
        self.thresholds = thresholds or [0.5] * len(names)

    def state(self) -> dict[str, Any]:
        return {"thresholds": self.thresholds}

    @staticmethod
    def balanced_weights(training: np.ndarray) -> list[float]:
        present, absent = ((training == value).sum(0).clip(1) for value in (1, 0))
        return (absent / present).tolist()

    @torch.no_grad()
    def initialise(self, head: nn.Module, training: np.ndarray) -> None:
        """Start from each tag's odds, or the first steps go into learning that most are rare."""
        if isinstance(bias := getattr(head, "bias", None), Tensor):
            odds = 1 / torch.tensor(self.balanced_weights(training))
            bias.copy_((odds if self.weights is None else odds * self.weights).log())

    def loss(
        self, outputs: Tensor, targets: Tensor, objective: Objective, criterion: Criterion | None
    ) -> Tensor:
        targets = targets.float()
        if criterion is not None:
            return masked_loss(criterion, outputs, targets, outputs.sigmoid())
        aims = targets.nan_to_num()
        if smoothing := objective.label_smoothing:
            aims = aims * (1 - smoothing) + smoothing / 2
        losses = F.binary_cross_entropy_with_logits(
            outputs, aims, pos_weight=self.weights, reduction="none"
        )
        return known_mean(losses, targets)

    def rows(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        targets = targets.float()
        losses = F.binary_cross_entropy_with_logits(outputs, targets.nan_to_num(), reduction="none")
        return {"loss": known_mean(losses, targets, 1), "label": targets, "outputs": outputs}

    def metrics(self, rows: Rows) -> dict[str, float]:
        rankings = self._rankings(rows)
        metrics = {"f1": self._macro_f1(rows, [0.5] * len(self.names)), **mean_scores(rankings)}
        if shares := [float(r.precision[-1]) for r in rankings if r.true.any()]:
            metrics["baseline_map"] = sum(shares) / len(shares)
        return metrics

    def calibrate(self, rows: Rows) -> None:
        self.thresholds = [ranking.best_threshold() for ranking in self._rankings(rows)]

    def tuned_metrics(self, rows: Rows) -> dict[str, float]:
        return {"tuned_f1": self._macro_f1(rows, self.thresholds)}

    def figures(self, rows: Rows) -> dict[str, Figure]:
        return {"curves": draw_curves(dict(enumerate(self._rankings(rows))), self.names)}

    def tables(self, rows: Rows) -> dict[str, Table]:
        def cells() -> Iterator[list[Cell]]:
            counts = zip(*self._counts(rows, self.thresholds).tolist(), strict=True)
            for index, (ranking, (true, taken, both)) in enumerate(
                zip(self._rankings(rows), counts, strict=True)
            ):
                known = int(rows["label"][:, index].isfinite().sum())
                pairs = (both, true), (both, taken), (2 * both, true + taken)
                shares = [part / whole if whole else None for part, whole in pairs]
                ranked = ranking.auc(), ranking.average_precision(), self.thresholds[index]
                yield [index, self.names[index], true, known, *ranked, *shares]

        header = "index", "tag", "count", "known", "auc", "ap", "threshold", "recall", "precision"
        return {"per_tag": ((*header, "f1"), cells())}

    def per_sample(self, rows: Rows) -> Table:
        taken = self.values(rows["outputs"]) >= _double(self.thresholds)
        pairs = zip(rows["label"] == 1, taken, strict=True)
        return ("label", "prediction"), ([self._joined(chosen) for chosen in two] for two in pairs)

    def out_of_fold(self, rows: Rows) -> Table:
        """No predicted tags, since the thresholds were chosen on these very samples."""
        pairs = zip(rows["label"] == 1, self.values(rows["outputs"]), strict=True)
        header = ["label", *(f"p_{name}" for name in self.names)]
        return header, ([self._joined(true), *values.tolist()] for true, values in pairs)

    def truth(self, target: Tensor) -> str:
        names = (caption(self.names, index)[0] for index in (target == 1).nonzero().flatten())
        text = ", ".join(names) or "none"
        return text if len(text) <= _CAPTION_LENGTH else f"{text[: _CAPTION_LENGTH - 1]}…"

    def answer(self, values: Tensor) -> str:
        return self.truth(values >= _double(self.thresholds))

    def values(self, outputs: Tensor) -> Tensor:
        return outputs.double().sigmoid()

    def predictions(self, values: Tensor, columns: Columns) -> Table:
        key = "tuned" if columns.threshold is None else columns.threshold
        taken = values >= _double(chosen_thresholds(self.thresholds, key, len(self.names)))
        header = ["tags", *(f"p_{name}" for name in self.names if columns.probabilities)]
        return header, (
            [self._joined(chosen), *(row.tolist() if columns.probabilities else ())]
            for chosen, row in zip(taken, values, strict=True)
        )

    def _joined(self, chosen: Tensor) -> str:
        return "|".join(self.names[index] for index in chosen.nonzero().flatten().tolist())

    def _rankings(self, rows: Rows) -> list[Ranking]:
        pairs = zip(rows["label"].T, self.values(rows["outputs"]).T, strict=True)
        return [Ranking.of(true[~true.isnan()] == 1, p[~true.isnan()]) for true, p in pairs]

    def _counts(self, rows: Rows, thresholds: list[float]) -> Tensor:
        """As `class_counts`: how often each tag is true, is predicted, and is both."""
        true = rows["label"] == 1
        taken = (self.values(rows["outputs"]) >= _double(thresholds)) & ~rows["label"].isnan()
        return torch.stack([true, taken, true & taken]).sum(1)

    def _macro_f1(self, rows: Rows, thresholds: list[float]) -> float:
        counts = self._counts(rows, thresholds)
        return macro_f1(counts) if counts.any() else 0.0


def _double(numbers: list[float]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.float64)
