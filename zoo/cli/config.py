"""Compose a command's configuration with Hydra, and check it against the command's `Keys`."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path
from types import NoneType
from typing import Any, cast

import hydra
import yaml

# `hydra.main` is built from these. It would read sys.argv itself, and print tracebacks.
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from zoo.cli.keys import group_options
from zoo.cli.keys.model import Options
from zoo.cli.overrides import for_hydra, key_of, parse, type_of
from zoo.errors import UserError, unknown_name
from zoo.schema import alternatives, check, field_types, our_config
from zoo.weights.names import architecture, maker

Config = dict[str, Any]

#: The groups in train.yaml's defaults list. No other command has any.
GROUPS = (
    "trainer",
    "data",
    "model",
    "recipe",
    "optim",
    "loss",
    "logger",
    "callbacks",
    "experiment",
)
_PLUGINS = {
    "hydra/launcher/joblib": "hydra-joblib-launcher",
    "hydra/launcher/submitit": "hydra-submitit-launcher",
    "hydra/sweeper/optuna": "hydra-optuna-sweeper",
}


@dataclass(frozen=True)
class Request:
    """What a command line asks Hydra to compose.

    `typed` holds the user's own arguments, and `resumed` the file and checkpoint to go on from.
    """

    command: str
    config_name: str
    overrides: tuple[str, ...]
    typed: tuple[str, ...]
    resumed: tuple[Path, Any] | None = None

    def names(self, key: str) -> bool:
        return key in map(key_of, self.overrides)

    def picks(self, group: str) -> bool:
        return any(key_of(item) == group and item[0] != "+" for item in self.overrides)

    def load(self, *more: str) -> DictConfig:
        """Compose, leaving out the overrides that sweep. Hydra's own node is included."""
        loader = GlobalHydra.instance().config_loader()
        with explained():
            try:
                return loader.load_configuration(
                    self.config_name, [*self.overrides, *more], RunMode.MULTIRUN
                )
            except MissingConfigException as error:
                group, _, name = (error.missing_cfg_file or "").partition("/")
                if not _store_foreign(group, name):
                    raise
        return self.load(*more)


def compose(command: str, args: Sequence[str]) -> Config:
    """Compose `configs/<command>.yaml` with the arguments, as plain and checked containers."""
    with session(command):
        request = make_request(command, args)
        refuse_sweeps(request)
        return checked(request, request.load())


@contextmanager
def session(
    command: str, config_path: str | None = None, config_dir: str | None = None
) -> Iterator[Hydra]:
    """Set Hydra up. It searches `config_path`, then our configs, then `config_dir`."""
    if hydra.__version__.startswith("1.3."):
        hydra.version.setbase("1.3")  # Later releases have no older behaviour to turn off.
    search_path = create_config_search_path("pkg://zoo.configs")
    for folder, anchor in ((config_path, "main"), (config_dir, "schema")):
        if folder is not None:
            if not os.path.isdir(folder):
                raise UserError(f"There is no folder of configs at {folder}.")
            path = f"file://{os.path.abspath(folder)}"
            search_path.prepend("command-line", path, SearchPathQuery(provider=anchor))
    outer = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        yield Hydra.create_main_hydra2(command, search_path)
    finally:
        GlobalHydra.instance().hydra = outer


def make_request(
    command: str, args: Sequence[str], config_name: str | None = None, sweeping: bool = False
) -> Request:
    keys = _keys(command).Keys
    ours = GROUPS if command == "train" else ()
    overrides: dict[str, str] = {}
    for arg in args:
        key = key_of(arg)
        group = key.partition("@")[0]
        grouped = group in ours or (group not in GROUPS and _options_of(group))
        if key in GROUPS and not ours and key != "model" and "={" not in arg:
            raise UserError(
                f"`zoo {command}` has no choice of {key}. Set keys such as {key}.NAME=."
            )
        arg = arg.lstrip("+") if key in ours else arg
        override = for_hydra(arg, keys, bool(grouped), sweeping)
        if not ours and "model" in field_types(keys):
            # Hydra would take `model` for the group, and it cannot be both a name and a section.
            override = override.replace("++model=", "++model_name=", key == "model")
            override = override.replace("++model.", "++options.", key.startswith("model."))
        elif key in ("model", "logger") and not override.startswith(("~", "++")):
            override = _with_choices_stored(key, override)
        overrides.pop(key, None)  # A later argument wins.
        overrides[key] = override
    return Request(command, config_name or command, tuple(overrides.values()), tuple(args))


def rehearse(composed: DictConfig) -> None:
    """Let `${hydra:...}` resolve where no job is running."""
    job = deepcopy(composed)
    job.hydra.runtime.output_dir, job.hydra.job.num, job.hydra.job.id = os.getcwd(), 0, "0"
    HydraConfig.instance().set_config(job)


def refuse_sweeps(request: Request) -> None:
    with explained():
        for override in parse(request.overrides):
            if override.is_sweep_override():
                raise UserError(
                    f"{override.input_line.lstrip('+')} has several values. "  # type: ignore[union-attr]
                    "Write a list as [a,b], or sweep with --multirun."
                )


def store(group: str, name: str, node: Mapping[str, Any]) -> str:
    """Make `node` an option of `group`, at the top level, and return the override that picks it."""
    ConfigStore.instance().store(name, dict(node), group, package="_global_")
    return f"{group}={name}"


def read_yaml(file: Path) -> Config:
    with explained():
        content = OmegaConf.to_container(OmegaConf.load(file))
    if not isinstance(content, dict):
        raise UserError(f"{file} must hold keys and their values.")
    return cast(Config, content)


def checked(request: Request, composed: DictConfig) -> Config:
    """Resolve a composed configuration, and refuse what the command's schema does not allow."""
    with explained():
        job = OmegaConf.masked_copy(composed, [key for key in map(str, composed) if key != "hydra"])
        config = cast(Config, OmegaConf.to_container(job, resolve=True))
    for key, value in flatten(config):
        if value == "???" and not request.names(key):
            raise UserError(f"This configuration needs {key}=...")
    config.pop("vars", None)
    module = _keys(request.command)
    if request.command == "train":
        # The task decides which data.* keys there are.
        check("task", config.get("task"), type_of("task", module.Keys))
        known = module.known_keys(config)
    else:
        known = our_config(request.command)
        if "model_name" in config:
            config["model"] = config.pop("model_name")
        if "ckpt" in known:
            known["options"] = {}
    check("", _match_keys(config, known, module.Keys, list(dict(flatten(known)))), module.Keys)
    if "ckpt" in known and config["model"]:
        check_model(config["model"], config["options"])
    return config


def check_model(name: str, options: Config) -> None:
    """Check one of our own models. A null option is left to the model's default."""
    if maker(name) != "zoo":
        return
    if name not in (models := group_options("model")):
        raise unknown_name("model", name, models)
    check("model", {key: value for key, value in options.items() if value is not None}, Options)


def unknown_key(key: str, known: Iterable[str]) -> UserError:
    """Suggest the keys that end as `key` does, such as optim.lr for lr, or else the nearest."""
    names, leaf = [name for name in known if not name.startswith("tuning.")], key.split(".")[-1]
    ending = [name for name in names if name.endswith((f".{leaf}", f"_{leaf}")) or name == leaf]
    if nearest := get_close_matches(key, ending, cutoff=0) or get_close_matches(key, names):
        return UserError(f"Unknown key '{key}'. Did you mean {' or '.join(nearest)}?")
    return UserError(f"Unknown key '{key}'. --cfg lists the keys.")


def flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dotted key with its value."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


@contextmanager
def explained() -> Iterator[None]:
    """Turn the errors of composition into one line."""
    try:
        yield
    except MissingConfigException as error:
        file = error.missing_cfg_file or ""
        for option, package in _PLUGINS.items():
            if file.startswith(option):
                raise UserError(f"{file} needs a plugin: pip install {package}") from None
        group, _, name = file.rpartition("/")
        if error.options:
            raise unknown_name(group, name, (o for o in error.options if o[0] != "_")) from None
        raise UserError(
            f"Cannot find the config '{file}'. Name its folder with --config-dir."
        ) from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else ""
        words = f"{error} {cause}".partition("object_type=")[0].partition("See https://")[0].split()
        raise UserError(" ".join(words).replace("++", "")) from None


def _keys(command: str) -> Any:
    return import_module(f"zoo.cli.keys.{command}")


def _options_of(group: str) -> list[str]:
    """The loader's own method would copy every stored config on each call."""
    loader: Any = GlobalHydra.instance().config_loader()
    return loader.repository.get_group_options(group)


def _match_keys(
    section: Config, known: Config, keys: type, names: list[str], at: str = ""
) -> Config:
    """Refuse unknown keys, make removed ones null, and return those that have a type.

    A section of `known` that is empty or has a `_target_` takes any key.
    """
    typed: Config = {}
    for name in section.keys() - known.keys():
        if known and "_target_" not in known:
            key = next(flatten({name: section[name]}, at), (f"{at}{name}",))[0]
            raise unknown_key(key.replace("options.", "model."), names)
    for name, inner in known.items():
        if isinstance(inner, dict):
            if section.get(name) is None:
                section[name] = {}
            if not isinstance(section[name], dict):
                example = f", as in {at}{name}.{next(iter(inner))}=" if inner else ""
                raise UserError(f"{at}{name} is a section. Set its keys one by one{example}.")
            typed[name] = _match_keys(section[name], inner, keys, names, f"{at}{name}.")
            continue
        if name not in section and NoneType not in dict(alternatives(type_of(at + name, keys))):
            raise UserError(f"{at}{name} needs a value, so it cannot be removed.")
        typed[name] = section.setdefault(name, None)
    return typed


def _with_choices_stored(group: str, override: str) -> str:
    """Make options of the names that have no file, and one option of a list of loggers."""
    with explained():
        (parsed,) = parse([override])
    if isinstance(several := parsed.value(), list):
        if group != "logger":
            raise UserError(f"{group}= takes one name. For several, use --multirun.")
        return _several_loggers([str(name) for name in several])
    names = parsed.sweep_iterator() if parsed.is_choice_sweep() else [parsed.value()]
    for name in names:
        _store_foreign(group, getattr(name, "text", str(name)))
    return override


def _several_loggers(names: list[str]) -> str:
    """Each goes into a section of its own, as logger.csv."""
    files = [{f"/logger@logger.{name}": name} for name in names if maker(name) == "zoo"]
    paths = {name.split(".")[-1]: {"_target_": name} for name in names if maker(name) != "zoo"}
    return store("logger", "_several", {"defaults": [*files, "_self_"], "logger": paths})


def _store_foreign(group: str, name: str) -> bool:
    """A model of torchvision's or timm's, and anything with an import path, needs no file."""
    key = {"model": "name", "logger": "_target_"}.get(group)
    if key is None or maker(name) == "zoo":
        return False
    folder, _, leaf = f"{group}/{name}".rpartition("/")
    known = leaf in _options_of(folder)
    node = {group: {key: name}}
    if group == "model" and architecture(name) in group_options("model"):
        node["tuning"] = our_config(f"model/{architecture(name)}").get("tuning", {})
    store(folder, leaf, node)
    return not known
