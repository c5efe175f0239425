"""Plan a training run: a new one, one repeated from its config, or a resumed one."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from omegaconf import OmegaConf

from zoo.cli import config as configs
from zoo.cli.config import GROUPS, Config, Request, flatten, store
from zoo.cli.keys.train import Keys, known_keys
from zoo.cli.overrides import key_of, parse
from zoo.cli.tasks import TASKS
from zoo.cli.train_config import named_targets, settle, with_recipe
from zoo.errors import UserError
from zoo.schema import field_types
from zoo.training.record import escape
from zoo.weights.names import require_trust

if TYPE_CHECKING:
    from zoo.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)

# Keys, or their beginnings, that decide what a checkpoint's tensors, position and best score mean.
_FIXED = (
    *("task", "model.", "weights", "frozen_bn", "freeze", "classes", "preprocessing.", "seed"),
    *("monitor", "optim.name", "optim._target_", "average.mode", "trainer.accumulate_grad_batches"),
    *("data._target_", "data.dataset", "data.batch_size", "data.image_size", "data.fit"),
    *("data.tokens", "data.lowercase", "data.steps", "data.max_vocabulary"),
    *("data.split_seed", "data.val_fraction", "data.test_fraction", "data.fold"),
)
_CSV_LOGGER = {"_target_": "lightning.pytorch.loggers.CSVLogger", "name": "csv"}


@dataclass(frozen=True)
class Plan:
    """A run about to start. With no `folder` it gets a new one."""

    config: Config
    folder: Path | None
    trust: bool = False
    resumed: "Checkpoint | None" = None
    in_place: bool = False
    changes: tuple[str, ...] = ()

    @property
    def start_step(self) -> int:
        state = self.resumed and self.resumed.training
        return state["position"]["step"] if state else 0


def plan_run(args: Sequence[str]) -> Plan:
    """The plan for `key=value` arguments."""
    with configs.session("train"):
        request = starting_from(configs.make_request("train", args))
        configs.refuse_sweeps(request)
        request = with_recipe(request, request.load())
        return make_plan(request, settle(request, configs.checked(request, request.load())))


def starting_from(request: Request, saved: Config | None = None, sweeping: bool = False) -> Request:
    """Lay the request over a `saved` configuration, or over that of the run that it resumes."""
    if (path := _resume_path(request)) is not None:
        if sweeping or saved is not None:
            raise UserError("resume= continues one run as it was. Leave out the other flags.")
        request = _resuming(request, path)
        assert request.resumed
        saved = escape(_data_only(request.resumed[1].config))
    if saved is None:
        return request
    if request.names("recipe"):
        raise UserError("A saved config has its recipe's values already. Set the keys themselves.")
    replaced = [group for group in ("model", "data", "logger") if request.picks(group)]
    choice = store("saved", "given", {k: v for k, v in saved.items() if k not in replaced})
    return replace(request, config_name="train", overrides=(choice, *request.overrides))


def make_plan(request: Request, config: Config) -> Plan:
    # A file never grants trust, so a run's record does not hold it.
    trust, config = config["trust"], config | {"trust": False, "resume": None}
    if not request.resumed:
        return Plan(config, Path(config["out"]) if config["out"] else None, trust)
    file, checkpoint = request.resumed
    if not trust:
        _require_trust(request, config, file, checkpoint)
    before, after = dict(flatten(checkpoint.config)), dict(flatten(config))
    typed = tuple(map(key_of, request.typed))
    changes = [
        key
        for key in {**before, **after}
        if before.get(key) != after.get(key)
        and key not in ("out", "resume", "trust")
        # A key that the checkpoint's release did not have takes its default.
        and (key in before or key.startswith(typed))
    ]
    for key in changes:
        if key.startswith(_FIXED):
            raise _cannot_change(key, file)
    home = file.parent.parent if file.parent.name == "checkpoints" else None
    if home and (later := _later_step(file, checkpoint)):
        log.info("%s has reached step %d, and stays as it is. This is a new run.", home, later)
        home = None
    folder = Path(config["out"]) if request.names("out") and config["out"] else home
    in_place = bool(home and folder and folder.resolve() == home.resolve())
    plan = Plan(config, folder, trust, checkpoint, in_place, tuple(changes))
    news = "".join(f", new {key}" for key in changes)
    log.info("Resuming from step %d of %s%s", plan.start_step, file, news)
    return plan


def _later_step(file: Path, checkpoint: "Checkpoint") -> int | None:
    """The step of the last.ckpt beside `file`, if resuming from `file` would take it back."""
    from zoo.weights.checkpoint import read_checkpoint
    from zoo.weights.files import DamagedFile

    last = file.with_name("last.ckpt")
    if last == file or not last.is_file():
        return None
    try:
        ours, theirs = (
            (saved.training or {})["position"]["step"]
            for saved in (checkpoint, read_checkpoint(last))
        )
    except DamagedFile:
        return None
    return theirs if theirs > ours else None


def needs_trust(config: Config) -> list[str]:
    """The sections of a checkpoint's configuration that would have a resume call code."""
    return [key for key, section in named_targets(config).items() if section != _CSV_LOGGER]


def _require_trust(request: Request, config: Config, file: Path, checkpoint: "Checkpoint") -> None:
    if f"model={checkpoint.model}" not in request.typed:
        for name in (checkpoint.model, config["model"]["name"]):
            require_trust(name, file, False)
    for key in needs_trust(config):
        replaced = key.startswith("logger") and request.picks("logger")
        section, _, name = key.partition(".")
        saved = checkpoint.config.get(section) or {}
        if not replaced and "_target_" in repr(saved.get(name) if name else saved):
            target = named_targets(config)[key]["_target_"]
            raise UserError(
                f"{file} names {target} as its {key}, and resuming would import and call that "
                "code. If you trust the file, add trust=true."
            )


def _resume_path(request: Request) -> str | None:
    for override in parse(item for item in request.overrides if item.startswith("++resume=")):
        if override.is_sweep_override():
            return ""
        return OmegaConf.create({"path": override.value()}, flags={"struct": True}).get("path")
    return None


def _resuming(request: Request, path: str) -> Request:
    names = dict(item for task in TASKS for item in flatten(known_keys({"task": task})))
    sections = {*field_types(Keys), *GROUPS, "hydra"} - {"tuning"}
    for key in map(key_of, request.typed):
        if key.split(".")[0].split("/")[0] not in sections:
            raise configs.unknown_key(key, names)
    from zoo.weights.checkpoint import find_checkpoint, read_checkpoint

    file = find_checkpoint(path, prefer="last")
    checkpoint = read_checkpoint(file)
    if not checkpoint.training:
        raise UserError(f"{file} holds no training state. Start from it with weights=.")
    overrides = [item for item in request.overrides if item != f"model={checkpoint.model}"]
    for item in overrides:
        if (
            key_of(item) in GROUPS
            and item[0] != "+"
            and key_of(item) not in ("logger", "callbacks")
        ):
            raise _cannot_change(item, file)
    return replace(request, overrides=tuple(overrides), resumed=(file, checkpoint))


def _data_only(saved: Config) -> Config:
    """A checkpoint may not grant trust, nor configure Hydra, which can be made to call code."""
    return {key: saved[key] for key in field_types(Keys) if key in saved and key != "trust"}


def _cannot_change(what: str, file: Path) -> UserError:
    return UserError(
        f"A resumed run cannot take another {what}. "
        f"Leave it out, or start a new run from these weights with weights={file}."
    )
