"""An evaluation's lines for the terminal, and its figures' files."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from zoo.training.metrics import METRICS, format_baseline, without_split
from zoo.weights.checkpoint import replacing


def summarise(metrics: Mapping[str, float], unit: str, published: Mapping[str, float]) -> str:
    """Format the metrics of one split, whose samples are counted in `unit`s."""
    values = without_split(metrics)
    count = round(values["count"])
    rows = {}
    for name, metric in METRICS.items():
        if (value := values.get(name)) is not None:
            counted = f" ({round(value * count):,} of {count:,})" if name.startswith("top") else ""
            rows[metric.label] = f"{value:{metric.form}}{counted}"
    if baseline := format_baseline(metrics):
        rows["baseline"] = baseline
    rows[unit] = f"{count:,}"
    rows[f"{unit}/s"] = f"{values[f'{unit}_per_s']:,.1f}"
    if published:
        rows["published"] = (
            f"top-1 {published['top1']:.2%}, top-5 {published['top5']:.2%} "
            "on ImageNet's validation set"
        )
    return "\n".join(f"{name:<19}{text}" for name, text in rows.items())


def write_figure(file: Path, figure: Figure) -> None:
    with replacing(file) as stream:
        figure.savefig(stream, format="png", dpi=120)
