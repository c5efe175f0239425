"""The table of metrics: how each is shown, and which way is better. It needs no torch."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple


class Figure(NamedTuple):
    label: str
    form: str
    rising: bool = True

    def show(self, value: float) -> str:
        return f"{self.label} {value:{self.form}}"


METRICS = {
    "top1": Figure("top-1", ".2%"),
    "top5": Figure("top-5", ".2%"),
    "map": Figure("mAP", ".2%"),
    "auc": Figure("AUC", ".2%"),
    "f1": Figure("F1", ".2%"),
    "tuned_f1": Figure("tuned F1", ".2%"),
    "balanced_accuracy": Figure("balanced accuracy", ".2%"),
    "mae": Figure("MAE", ".5g", rising=False),
    "rmse": Figure("RMSE", ".5g", rising=False),
    "r2": Figure("R²", ".4f"),
    "perplexity": Figure("perplexity", ".2f", rising=False),
    "unknown_share": Figure("unknown tokens", ".1%", rising=False),
    "loss": Figure("loss", ".4f", rising=False),
}
#: `baseline_NAME` is the metric of the best answer that ignores the input.
_BASELINES = {
    "top1": "always answering the commonest class",
    "map": "giving every sample the same scores",
    "rmse": "always answering the mean",
}
_BESIDE_TOP1 = ("map", "auc", "f1", "balanced_accuracy")

if TYPE_CHECKING:
    Metric = str
else:
    Metric = Literal[tuple(f"val/{name}" for name in METRICS)]


def higher_is_better(metric: str) -> bool:
    return METRICS[metric.partition("/")[2]].rising


def without_split(metrics: Mapping[str, float]) -> dict[str, float]:
    return {name.partition("/")[2]: value for name, value in metrics.items()}


def format_metrics(metrics: Mapping[str, float], monitor: str = "") -> str:
    """One line. Beside top-1, a classifier's other metrics are shown only if monitored."""
    values = without_split(metrics)
    hidden = {name for name in _BESIDE_TOP1 if "top1" in values and monitor != f"val/{name}"}
    shown = (name for name in METRICS if name in values and name not in hidden)
    return ", ".join(METRICS[name].show(values[name]) for name in shown)


def format_baseline(metrics: Mapping[str, float]) -> str | None:
    """What an answer that ignores the input would score, for the tasks that have one."""
    values = without_split(metrics)
    for name, answer in _BASELINES.items():
        if (baseline := values.get(f"baseline_{name}")) is not None:
            gain = (values[name] - baseline) * (1 if METRICS[name].rising else -1)
            better = gain > 1e-9 * abs(baseline)
            verdict = "" if better else f". The model's {METRICS[name].label} is no better."
            return f"{METRICS[name].show(baseline)} by {answer}{verdict}"
    return None
