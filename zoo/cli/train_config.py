"""Pick a training run's recipe, and check its keys against each other."""

import os
import re
from dataclasses import replace
from difflib import get_close_matches
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from zoo.cli import config as configs
from zoo.cli.config import GROUPS, Config, Request, flatten, store
from zoo.cli.keys import group_options
from zoo.cli.keys.sizing import Sizing
from zoo.cli.keys.train import BESIDE_TARGET
from zoo.cli.overrides import key_of
from zoo.cli.tasks import TASKS, row_of
from zoo.errors import UserError, unknown_name
from zoo.schema import our_config
from zoo.training.settings import Optim
from zoo.weights.names import maker

# Beside a `_target_`, these keys are its arguments, and so are passed only if the user sets them.
_UNSET_BESIDE_TARGET = {
    "optim": dict.fromkeys(("name", "momentum", "nesterov", "betas")),
    "loss": {"label_smoothing": None},
    "data": {},
}
_LIMITS = ("max_epochs", "max_steps")
_NO_LIMIT = -1


def with_recipe(request: Request, composed: DictConfig) -> Request:
    """Add the data group and the recipe that suit the model, unless they are named."""
    choices = composed.hydra.runtime.choices
    raw: Any = OmegaConf.to_container(composed)
    sections: Config = {key: raw[key] if isinstance(raw.get(key), dict) else {} for key in GROUPS}
    own = [name for name in BESIDE_TARGET if "_target_" in sections[name]]
    row, recipe, more = row_of(raw.get("task")), choices.get("recipe"), []
    texts = {other.data for other in TASKS.values() if not other.reads_pictures}
    group = choices.get("data")
    if group == "images" and not request.picks("data"):
        more += ["~data"] if "data" in own else [] if row.reads_pictures else [f"data={row.data}"]
    elif group in group_options("data") and row.data != (group if group in texts else "images"):
        name = sections["model"].get("name")
        raise UserError(f"{name} trains on {row.data}. Leave out data={group}.")
    if not row.reads_pictures and recipe != "auto" and recipe in group_options("recipe"):
        raise UserError(f"recipe={recipe} is for image models. Leave it out.")
    if recipe == "auto":
        picks = row.reads_pictures and not request.resumed
        recipe = _suitable(raw, sections["data"]) if picks else None
        more.append(f"recipe={recipe}" if recipe else "~recipe")
    if "for_task" in choices and raw.get("task") in group_options("for_task"):
        name = f"{raw['task']}_from_weights"
        name = name if raw.get("weights") and name in group_options("for_task") else raw["task"]
        node = our_config(f"for_task/{name}")
        more.append(store("for_task", "_own", {k: v for k, v in node.items() if k not in own}))
    if own and "recipe" in choices:
        more = [item for item in more if key_of(item) != "recipe"]
        more.append(store("recipe", "_own", _beside_targets(recipe, own)))
    replaced = set(map(key_of, more))
    kept = [item for item in request.overrides if key_of(item) not in replaced or item[0] == "+"]
    return replace(request, overrides=(*kept, *more))


def settle(request: Request, config: Config) -> Config:
    """Drop what only composition needs, and check the keys against each other."""
    del config["tuning"]
    for name, unset in _UNSET_BESIDE_TARGET.items():
        if "_target_" in config[name]:
            config[name] = {
                k: v for k, v in config[name].items() if v is not None or k not in unset
            }
    if config["resume"] and not request.resumed:
        raise UserError("Give resume= on the command line, and not in a config file.")
    _check_model(request, config)
    _check_task(config, fresh=not request.resumed)
    Optim(**settings_of(config, "optim"))
    if "_target_" not in config["data"]:
        TASKS[config["task"]].options(**config["data"])
        for key in ("root", "labels"):
            # A label table may be named relative to the root.
            if (path := config["data"].get(key)) and (key == "root" or os.path.exists(path)):
                config["data"][key] = os.path.abspath(path)
    _settle_length(request, config["trainer"], sized=bool(Sizing(**config["sizing"]).rows))
    config["callbacks"] = {name: c for name, c in config["callbacks"].items() if c is not None}
    for key, section in named_targets(config).items():
        if not isinstance(section, dict) or not isinstance(section.get("_target_"), str):
            raise UserError(f"{key} needs {key}._target_, the import path of a class.")
    return config


def settings_of(config: Config, name: str) -> Config:
    """The keys of a section that are ours, and not the arguments of its `_target_`."""
    section = config[name]
    return {k: section[k] for k in BESIDE_TARGET[name]} if "_target_" in section else section


def named_targets(config: Config) -> dict[str, Any]:
    """The sections that name an object to build, by their keys."""
    found = {name: config[name] for name in BESIDE_TARGET if "_target_" in config[name]}
    if "data" not in found and config["data"].get("transform") is not None:
        found["data.transform"] = config["data"]["transform"]
    logger = config["logger"]
    if logger and not all(isinstance(item, dict) for item in logger.values()):
        found["logger"] = logger
    else:
        found |= {f"logger.{name}": item for name, item in logger.items() if item}
    return found | {f"callbacks.{name}": item for name, item in config["callbacks"].items()}


def _suitable(config: Config, data: Config) -> str:
    if config.get("weights"):
        return "finetune"
    if data.get("dataset") and "_target_" not in data:
        return "small"
    return "photos" if data.get("root") or "_target_" in data else "sample"


def _beside_targets(recipe: str | None, own: list[str]) -> Config:
    """One of our recipes, without what only our own optimiser, loss or data would take."""
    node: Config = {}
    if recipe and recipe in group_options("recipe"):
        node = _our_recipe(recipe)
    elif recipe:
        node = {"defaults": [f"/recipe/{recipe}", "_self_"]}
    for name in own:
        kept = {k: v for k, v in node.get(name, {}).items() if k in BESIDE_TARGET[name]}
        node[name] = kept | _UNSET_BESIDE_TARGET[name]
    if "optim" in own:
        node["optim"]["weight_decay"] = 0.0  # AdamW's would be far too much for most others.
    return node


def _our_recipe(name: str) -> Config:
    node = our_config(f"recipe/{name}") or {}
    bases = [_our_recipe(base) for base in node.pop("defaults", ()) if base != "_self_"]
    return cast(Config, OmegaConf.to_container(OmegaConf.merge(*bases, node)))


def _check_model(request: Request, config: Config) -> None:
    model = config["model"]
    if "_target_" in model:
        model["name"] = model.pop("_target_")
    if not isinstance(model.get("name"), str):
        raise UserError(f"Name a model with model=: {', '.join(group_options('model'))}.")
    configs.check_model(model["name"], model)
    if maker(model["name"]) != "zoo":
        return
    # The model refuses an unknown option itself, but only once torch is there.
    listed = [f"model.{name}" for name in our_config(f"model/{model['name']}")["model"]]
    for key in (arg.partition("=")[0] for arg in request.typed):
        near = get_close_matches(key[6:], [name[6:] for name in listed], cutoff=0.8)
        if key.startswith("model.") and key not in listed and near:
            raise unknown_name("key", key, listed)


def _check_task(config: Config, fresh: bool) -> None:
    name, task, row = config["model"]["name"], config["task"], TASKS[config["task"]]
    if row.reads_pictures == (name == "qrnn"):
        able = (other for other, does in TASKS.items() if does.reads_pictures != row.reads_pictures)
        raise UserError(f"{name} cannot do task={task}, only {', '.join(able)}.")
    if (monitor := config["monitor"]) not in (None, "val/loss", *row.monitors):
        raise UserError(
            f"task={task} has no {monitor}. Use monitor={', '.join(row.monitors)} or val/loss."
        )
    if config["early_stopping"] and config["trainer"]["limit_val_batches"] == 0 and fresh:
        raise UserError("early_stopping needs validation. Leave out trainer.limit_val_batches=0.")
    defaults = dict(flatten(our_config("train") | {"data": our_config(f"data/{row.data}")}))
    for key, value in flatten(config) if fresh else ():
        if key.startswith(row.unused) and value not in (None, defaults.get(key)):
            raise UserError(f"{key} is not for task={task}. Leave it out.")


def _settle_length(request: Request, trainer: Config, sized: bool) -> None:
    left_to_data = sized and trainer["max_epochs"] is None and not request.resumed
    trainer.update({key: trainer[key] or _NO_LIMIT for key in _LIMITS})
    # A limit on the command line replaces the recipe's, whichever of the two that is.
    named = [key for key in _LIMITS if request.names(f"trainer.{key}")]
    if any(trainer[key] != _NO_LIMIT for key in named):
        trainer.update({key: _NO_LIMIT for key in _LIMITS if key not in named})
    if all(trainer[key] == _NO_LIMIT for key in _LIMITS):
        if not left_to_data:
            raise UserError("The schedule needs a length. Set trainer.max_epochs or max_steps.")
        trainer["max_epochs"] = None
    for key in ("max_time", "val_check_interval"):
        if isinstance(trainer[key], str) and not re.fullmatch(r"\d{1,4}(:\d+){3}", trainer[key]):
            raise UserError(f"trainer.{key} must be a number or DD:HH:MM:SS, not {trainer[key]}.")
