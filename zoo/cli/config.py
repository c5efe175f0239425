"""Turn `key=value` arguments into a plain configuration.

Hydra composes the groups and parses values. Paths and other text bypass its grammar, which would
reject `epoch=1-step=2.ckpt` and turn `2026_01_01` into a number.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from itertools import product
from typing import Any, cast

from hydra import compose as compose_groups
from hydra import initialize_config_module
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from zoo.errors import UserError, unknown_name

Config = dict[str, Any]

_PATH_KEYS = {"root", "out", "resume", "ckpt", "weights", "input", "labels"}
_TEXT_KEYS = {"prompt"}
# Sections that pass their keys on to a constructor, so that `+` may add to them.
_OPEN_SECTIONS = ("trainer.", "model.")


def compose(command: str, args: Sequence[str]) -> Config:
    """Compose `configs/<command>.yaml` with the arguments, as plain containers."""
    pairs = split_arguments(args)
    groups = config_groups(command)
    choices = []
    for group in groups & pairs.keys():
        choice = pairs.pop(group)
        if choice != "null" and choice not in group_options(group):
            raise unknown_name(group, choice, group_options(group))
        if choice != "null":
            choices.append(f"{group}={choice}")
    with initialize_config_module("zoo.configs", version_base="1.3"):
        config = compose_groups(command, choices)
    return apply_overrides(cast(Config, OmegaConf.to_container(config)), pairs)


def split_arguments(args: Sequence[str]) -> dict[str, str]:
    """Map each key to its text. A later argument wins."""
    pairs = {}
    for arg in args:
        key, equals, text = arg.partition("=")
        if not equals or key.startswith("-"):
            raise UserError(f"Arguments have the form key=value, which '{arg}' does not.")
        name = key.lstrip("+")
        pairs[f"+{name}" if key != name and name.startswith(_OPEN_SECTIONS) else name] = text
    return pairs


def apply_overrides(base: Config, pairs: Mapping[str, str], resolve: bool = True) -> Config:
    """Return `base` with the values of `pairs`, and with interpolations resolved if asked."""
    known = dict(flatten(base))
    values = {}
    for typed_key, text in pairs.items():
        key = typed_key.lstrip("+")
        if key not in known and key == typed_key:
            raise _unknown_key(key, known)
        values[key] = _parse_value(key, text, known.get(key))
    if resolve:
        # Text is set afterwards, so that a "${" in it is no interpolation.
        config = OmegaConf.create(base)
        for key, value in values.items():
            OmegaConf.update(config, key, None if isinstance(value, str) else value, merge=False)
        base = _resolved(config)
    return _with_values(base, values)


def expand_sweep(args: Sequence[str]) -> list[list[str]]:
    """List the arguments of every job in a sweep such as `optim.lr=0.1,0.01 seed=range(3)`."""
    axes = []
    for key, text in split_arguments(args).items():
        if _leaf(key) in _PATH_KEYS:
            whole = key == "out" or os.path.exists(os.path.expanduser(text))
            texts = [text] if whole else text.split(",")
        else:
            override = _parse_override(key, text)
            discrete = override.is_sweep_override() and override.is_discrete_sweep()
            texts = list(override.sweep_string_iterator()) if discrete else [text]
        axes.append([f"{key}={choice}" for choice in texts])
    return [list(job) for job in product(*axes)]


def flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dotted key with its value."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def config_groups(command: str) -> set[str]:
    """The groups in a command's defaults list."""
    text = files("zoo.configs").joinpath(f"{command}.yaml").read_text(encoding="utf-8")
    entries = cast(DictConfig, OmegaConf.create(text)).get("defaults", [])
    return {key.split()[-1] for entry in entries if not isinstance(entry, str) for key in entry}


def group_options(group: str) -> list[str]:
    names = (entry.name for entry in files("zoo.configs").joinpath(group).iterdir())
    return sorted(n.removesuffix(".yaml") for n in names if n.endswith(".yaml") and n[0] != "_")


def _leaf(key: str) -> str:
    return key.rpartition(".")[2]


def _unknown_key(key: str, known: Mapping[str, Any]) -> UserError:
    error = unknown_name("key", key, [k for k in known if k.startswith(f"{key}.")] or known)
    if key.startswith(_OPEN_SECTIONS) and any(k.startswith(key.split(".")[0] + ".") for k in known):
        return UserError(f"{error} To pass on an argument that is not listed, write +{key}=...")
    return error


def _parse_value(key: str, text: str, default: Any) -> Any:
    if _leaf(key) in _TEXT_KEYS:
        return text
    if _leaf(key) in _PATH_KEYS:
        if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
            text = text[1:-1]
        if not text:
            raise UserError(f"{key}= is empty. Give it a path, or leave it out.")
        return None if text == "null" else os.path.expanduser(text)
    try:
        override = _parse_override(key, text)
    except UserError:
        if isinstance(default, str):
            return text
        raise
    if override.is_sweep_override():
        raise UserError(
            f"{key}={text} has several values. Write a list as [a,b]; "
            "`zoo train --multirun` runs a sweep."
        )
    value = override.value()
    if isinstance(default, bool) and not isinstance(value, bool):
        raise UserError(f"{key} takes true or false, not '{text}'.")
    if type(default) in (int, float) and isinstance(value, str) and not key.startswith("trainer."):
        raise UserError(f"{key} takes a number, not '{text}'.")
    return value


def _parse_override(key: str, text: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([f"key={text}"])[0]
    except HydraException:
        raise UserError(f"Cannot read the value in {key}={text}.") from None


def _resolved(config: DictConfig) -> Config:
    try:
        return cast(Config, OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    except MissingMandatoryValue as error:
        raise UserError(f"This configuration needs {error.full_key}=...") from None
    except OmegaConfBaseException as error:
        raise UserError(str(error).splitlines()[0]) from None


def _with_values(base: Config, values: Mapping[str, Any]) -> Config:
    config = {k: _with_values(v, {}) if isinstance(v, dict) else v for k, v in base.items()}
    for key, value in values.items():
        *parents, leaf = key.split(".")
        section = config
        for parent in parents:
            section = section.get(parent)  # type: ignore[assignment]
            if not isinstance(section, dict):
                raise UserError(f"There is no section '{parent}' to hold {key}.")
        section[leaf] = value
    return config
