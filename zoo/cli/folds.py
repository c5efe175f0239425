"""A folder of runs that differ in their fold: their summary, and finding them again."""

import csv
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

from zoo.cli.config import Config
from zoo.cli.console import for_shell
from zoo.cli.overrides import key_of
from zoo.errors import UserError
from zoo.training.metrics import METRICS, higher_is_better

_JOB = "fold.json"
_PREDICTIONS = "out_of_fold"


class Fold(NamedTuple):
    name: int | str
    #: The key that chooses it.
    key: str
    #: How many there are, or else the user's column that deals them.
    folds: int | None = None
    column: str | None = None

    def among(self, count: int) -> str:
        return f"{count} of {self.folds} folds" if self.folds else f"{count} folds"


def fold_of(config: Config) -> Fold | None:
    data = config.get("data", {})
    if "_target_" in data:
        return None
    if data.get("folds"):
        return Fold(data["fold"] or 0, "data.fold", data["folds"])
    if data.get("train_split") == "rest" and data["val_split"] is not None:
        return Fold(data["val_split"], "data.val_split", column=data["split_column"])
    return None


def note_fold(folder: Path, config: Config, overrides: Iterable[str]) -> None:
    """Record what a finished job shares with the other folds of its cross-validation."""
    if fold := fold_of(config):
        shared = sorted(item for item in overrides if key_of(item) != fold.key)
        (folder / _JOB).write_text(json.dumps({"fold": fold, "shared": shared}))


def summarise_folds(parent: Path, monitor: str) -> bool:
    """Print and write each cross-validation's mean and spread. Tell whether there was one.

    Folds that an earlier sweep left in `parent` count too.
    """
    jobs = {file.parent: json.loads(file.read_bytes()) for file in sorted(parent.rglob(_JOB))}
    groups: dict[tuple, dict[Fold, Path]] = defaultdict(dict)
    for folder, job in jobs.items():
        if (folder / "metrics.json").exists():
            groups[tuple(job["shared"])][Fold(*job["fold"])] = folder
    if all(len(runs) < 2 for runs in groups.values()):
        return False
    common, means = set.intersection(*map(set, groups)), {}
    for number, (shared, folds) in enumerate(groups.items()):
        runs = list(folds.values())
        label = " ".join(item.lstrip("+") for item in shared if item not in common)
        suffix = f"-{number}" * (len(groups) > 1)
        spreads = _spreads(runs)
        summary = {"settings": label, "runs": [run.name for run in runs], **spreads}
        (parent / f"folds{suffix}.json").write_text(json.dumps(summary, indent=2) + "\n")
        metric, (mean, std) = METRICS[monitor.partition("/")[2]], spreads[monitor].values()
        print(
            f"Folds:       {label and f'{label}: '}{metric.show(mean)} ± {std:{metric.form}}, "
            f"the mean and standard deviation of {next(iter(folds)).among(len(runs))}"
        )
        table = parent / f"{_PREDICTIONS}{suffix}.csv"
        _join({fold.name: run / f"{_PREDICTIONS}.csv" for fold, run in folds.items()}, table)
        print(f"Out of fold: {for_shell(table)}")
        if len(runs) == max(map(len, groups.values())):  # Fewer folds may be the easy ones.
            means[label] = mean
    if len(means) > 1:
        best = (max if higher_is_better(monitor) else min)(means, key=means.__getitem__)
        print(f"Best:        {best}, by the mean of {monitor}")
    return True


def fold_runs(path: str | None) -> list[Path]:
    """The runs in a folder that is no run itself."""
    if path is None or any(Path(path).glob("checkpoints/*.ckpt")) or any(Path(path).glob("*.ckpt")):
        return []
    return sorted({file.parents[1] for file in Path(path).glob("*/checkpoints/*.ckpt")})


def describe_folds(path: str, configs: Sequence[Config]) -> str:
    """How many they are. It refuses runs that are not different folds of one division."""
    folds = {fold for config in configs if (fold := fold_of(config))}
    if len(folds) < len(configs) or len({(fold.folds, fold.column) for fold in folds}) > 1:
        raise UserError(
            f"The runs in {path} are not the folds of one cross-validation. Name one of them, "
            "or move one run of each fold into a folder."
        )
    return folds.pop().among(len(configs))


def _spreads(runs: Sequence[Path]) -> dict[str, dict[str, float]]:
    metrics = [json.loads((run / "metrics.json").read_bytes()) for run in runs]
    values = {
        key: [m[key] for m in metrics] for key in metrics[0] if all(key in m for m in metrics)
    }
    return {k: {"mean": fmean(v), "std": stdev(v) if v[1:] else 0.0} for k, v in values.items()}


def _join(tables: dict[int | str, Path], file: Path) -> None:
    """One table with a column for the fold. The cells are already safe for a spreadsheet."""
    header: dict[str, None] = {}
    for table in tables.values():
        with table.open(encoding="utf-8", newline="") as stream:
            first, *others = next(csv.reader(stream))
        header |= dict.fromkeys([first, "fold", *others])
    with file.open("w", encoding="utf-8", newline="") as joined:
        writer = csv.DictWriter(joined, list(header))
        writer.writeheader()
        for fold, table in tables.items():
            with table.open(encoding="utf-8", newline="") as stream:
                writer.writerows(row | {"fold": fold} for row in csv.DictReader(stream))
