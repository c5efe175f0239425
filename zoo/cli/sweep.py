"""Sweeps, by Hydra's sweeper and launcher. Each job gets a folder that is named for its values."""

import json
import logging
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from zoo.cli import explain
from zoo.cli.config import Config, Request, explained, rehearse
from zoo.cli.console import for_shell, show_messages
from zoo.cli.folds import note_fold, summarise_folds
from zoo.cli.overrides import key_of, parse, quote
from zoo.cli.tasks import row_of
from zoo.errors import UserError
from zoo.schema import check
from zoo.training.cluster import launched_ranks
from zoo.training.metrics import Metric, higher_is_better

log = logging.getLogger(__name__)

_RESULT = "result.txt"
_FAILED = "failed"


@dataclass(frozen=True)
class _Job:
    """What a launcher calls, perhaps in another process. It returns the monitored metric."""

    request: Request
    configure: Callable[[Request], Config]
    run: Callable[[Request, Config], Any]
    worst: float

    def __call__(self, _: DictConfig) -> float:
        show_messages()
        settings = HydraConfig.get()
        folder = Path(settings.runtime.output_dir)
        request = _one_job(self.request, _overrides(settings))
        if any(folder.glob("checkpoints/*.ckpt")):
            raise UserError(f"{folder} already holds a run. Choose another out=.")
        log.info("Job %s", folder.name)
        try:
            config = self.configure(request)
            _check_ranks(config, launched_ranks())
            ended = self.run(request, config | ({"out": str(folder)} if "out" in config else {}))
            note_fold(folder, config, request.overrides)
            result, score = ended or ("done", None)
        except Exception as error:
            cause = explain(error) or repr(error)
            log.error("error: %s", cause, exc_info=explain(error) is None)
            result, score = f"{_FAILED}: {cause}", None
        (folder / _RESULT).write_text(f"{result}\n", "utf-8", "backslashreplace")
        return self.worst if score is None else score


def sweep(
    hydra: Any,
    request: Request,
    composed: DictConfig,
    configure: Callable[[Request], Config],
    run: Callable[[Request, Config], Any],
) -> None:
    """Run every job, whether or not the others fail, and list their results."""
    if launched_ranks() > 1:
        raise UserError("Every rank would start its own sweep. Run --multirun without a launcher.")
    settings: Any = OmegaConf.to_container(composed.hydra)
    choices = settings["runtime"]["choices"]
    with explained():
        overrides = parse(_overrides(composed.hydra))
        if choices["hydra/sweeper"] == "basic" and not settings["sweeper"]["params"]:
            rehearse(composed)
            for job in BasicSweeper.split_arguments(overrides, None)[0]:
                config = configure(_one_job(request, job))
                if "submitit" not in choices["hydra/launcher"]:
                    _check_ranks(config, 1)
        parent = composed.get("out") or composed.hydra.sweep.dir

    more = ["hydra.mode=MULTIRUN"]
    if not composed.get("out") and settings["sweep"]["dir"].startswith("multirun/${now:"):
        from zoo.training.folder import new_folder  # It imports torch.

        parent = new_folder("runs", "sweep")
    more.append(f"hydra.sweep.dir={quote(str(parent))}")
    if settings["sweep"]["subdir"] == "${hydra.job.num}":
        fixed = {o.key_or_group for o in overrides if not o.is_sweep_override()}
        OmegaConf.register_new_resolver("zoo_job", partial(_job_name, fixed), replace=True)
        more.append("hydra.sweep.subdir='${zoo_job:}'")
    monitor = composed.get("monitor") or row_of(composed.get("task")).monitors[0]
    check("monitor", monitor, Metric)
    rising = higher_is_better(monitor)
    if "direction" in settings["sweeper"] and not request.names("hydra.sweeper.direction"):
        if not (composed.get("monitor") or (request.command == "train" and composed.model)):
            raise UserError("This sweeper needs one metric. Name one model, or set monitor=.")
        more.append(f"hydra.sweeper.direction={'maximize' if rising else 'minimize'}")

    before = _results(Path(parent))
    job_function = _Job(request, configure, run, -math.inf if rising else math.inf)
    with explained():
        hydra.multirun(request.config_name, job_function, [*request.overrides, *more])
    _summarise(Path(parent), [file for file, _ in _results(Path(parent)) - before], monitor)


def _summarise(parent: Path, files: list[Path], monitor: str) -> None:
    files.sort(key=lambda file: (len(file.parent.name.partition("-")[0]), file))
    results = [file.read_text(encoding="utf-8").strip() for file in files]
    print("\nSweep:")
    for file, result in zip(files, results, strict=True):
        print(f"  {file.parent.name}: {result}")
    folders = [file.parent for file in files]
    if not summarise_folds(parent, monitor) and len(scores := _scores(folders, monitor)) > 1:
        best = (max if higher_is_better(monitor) else min)(scores, key=scores.__getitem__)
        print(f"Best:        {for_shell(best)}, by {monitor}")
    if any(parent.rglob("events.out.tfevents.*")):
        print(f"Compare:     tensorboard --logdir {for_shell(parent)}")
    if failures := sum(result.startswith(_FAILED) for result in results):
        raise UserError(f"{failures} of {len(results)} jobs failed.")


def _scores(folders: list[Path], monitor: str) -> dict[Path, float]:
    files = [file for folder in folders for file in folder.glob("metrics.json")]
    metrics = {file.parent: json.loads(file.read_bytes()) for file in files}
    return {folder: found[monitor] for folder, found in metrics.items() if monitor in found}


def _results(parent: Path) -> set[tuple[Path, int]]:
    return {(file, file.stat().st_mtime_ns) for file in parent.rglob(_RESULT)}


def _one_job(request: Request, overrides: Iterable[str]) -> Request:
    search = (item for item in request.overrides if key_of(item) == "hydra.searchpath")
    return replace(request, overrides=(*search, *overrides))


def _overrides(settings: Any) -> tuple[str, ...]:
    return tuple(OmegaConf.to_container(settings.overrides.task))  # type: ignore[arg-type]


def _job_name(fixed: set[str]) -> str:
    settings = HydraConfig.get()
    varying = [item.lstrip("+") for item in _overrides(settings) if key_of(item) not in fixed]
    label = re.sub(r"[^\w.,=+-]", "_", ",".join(varying).replace("'", ""))
    return f"{settings.job.num}-{label[:60]}".rstrip("-")


def _check_ranks(config: Config, launched: int) -> None:
    """Lightning starts further ranks by repeating the command line, which is the whole sweep."""
    options = config.get("trainer", {})
    devices = options.get("devices") or 1
    if devices in ("auto", -1):
        devices = import_module("torch").cuda.device_count()
    several = (len(devices) if isinstance(devices, list) else devices) > 1
    if launched == 1 and (several or (options.get("num_nodes") or 1) > 1):
        raise UserError(
            "A job of --multirun is one process, unless hydra/launcher=submitit_slurm starts its "
            "ranks. Leave out trainer.devices, or start each run by itself."
        )
