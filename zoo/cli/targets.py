"""Build the objects that a configuration names with `_target_`."""

import inspect
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from hydra.errors import HydraException
from hydra.utils import instantiate
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.loggers import Logger

from zoo.cli.config import Config
from zoo.cli.keys.train import BESIDE_TARGET
from zoo.cli.train_config import named_targets
from zoo.errors import UserError
from zoo.training.lightning.loggers import continuing
from zoo.training.record import escape
from zoo.weights.names import import_object


def factory(key: str, section: Config) -> Callable[..., Any]:
    """The section's `_target_` with its arguments. The caller may add some."""
    ours = BESIDE_TARGET.get(key, ())
    path = section["_target_"]
    if not callable(import_object(path)):
        raise UserError(f"{key}._target_={path} is neither a class nor a function.")
    arguments = escape({name: value for name, value in section.items() if name not in ours})
    arguments |= {"_target_": path.replace(":", "."), "_partial_": True, "_convert_": "all"}

    def explained(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return call(*args, **kwargs)
        except (
            HydraException,
            ImportError,
            TypeError,
            ValueError,
            MisconfigurationException,
        ) as error:
            cause = " ".join(str(error.__cause__ or error).split())
            raise UserError(f"{key}._target_={path} failed: {cause}") from error

    return partial(explained, explained(instantiate, arguments))


def build(key: str, section: Config, kind: type, **arguments: Any) -> Any:
    made = factory(key, section)(**arguments)
    if not isinstance(made, kind):
        twin = any(base.__module__.startswith("pytorch_lightning") for base in type(made).mro())
        mend = " Import it from lightning.pytorch, and not from pytorch_lightning." * twin
        raise UserError(
            f"{key}._target_={section['_target_']} does not give a {kind.__name__}.{mend}"
        )
    return made


def criterion(section: Config, **arguments: Any) -> Callable[..., Any]:
    """A loss of (logits, targets), from a class, from a function that makes one, or being one."""
    make = factory("loss", section)
    target = import_object(section["_target_"])
    if inspect.isfunction(target) and _open_arguments(target, section) == 2:
        return _LossFunction(make, arguments.get("weight"))
    made = make(**arguments)
    if not callable(made):
        raise UserError(f"loss._target_={section['_target_']} does not give a loss to call.")
    return made


class _LossFunction(torch.nn.Module):
    def __init__(self, function: Callable[..., Any], weight: torch.Tensor | None) -> None:
        super().__init__()
        self._function = function
        self.register_buffer("weight", weight)

    def forward(self, logits: torch.Tensor, targets: torch.Tensor) -> Any:
        return self._function(logits, targets, **dict(self.named_buffers()))


def transform(section: Config) -> Callable[..., Any]:
    """A function of a picture: one that is named, or one that a class or a function makes."""
    target, make = import_object(section["_target_"]), factory("data.transform", section)
    if not (inspect.isclass(target) or inspect.isfunction(target)):
        if len(section) > 1:
            raise UserError(f"{section['_target_']} is built already, and takes no arguments.")
        return target
    if inspect.isfunction(target) and _open_arguments(target, section):
        return make
    if not callable(made := make()):
        raise UserError(f"data.transform._target_={section['_target_']} gives nothing to call.")
    return made


def _open_arguments(function: Callable[..., Any], section: Config) -> int:
    """How many positional arguments have neither a default nor a key in `section`."""
    parameters = inspect.signature(function).parameters.values()
    unfilled = [p for p in parameters if p.default is p.empty and p.name not in section]
    return sum(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in unfilled)


def callbacks(config: Config) -> dict[str, Callback]:
    sections = named_targets(config).items()
    return {key: build(key, s, Callback) for key, s in sections if key.startswith("callbacks.")}


def loggers(config: Config, folder: Path, runs: Mapping[str, str]) -> list[Logger]:
    """Those with a `save_dir` write into the run folder by default, and go on with `runs`."""
    made = []
    for key, section in named_targets(config).items():
        if key.startswith("logger"):
            target = import_object(section["_target_"])
            defaults = continuing(target, runs)
            if callable(target) and "save_dir" in inspect.signature(target).parameters:
                defaults["save_dir"] = str(folder)
            arguments = {name: v for name, v in defaults.items() if section.get(name) is None}
            made.append(build(key, section, Logger, **arguments))
    return made


def own_data(
    section: Config, trainer: Trainer, stage: str
) -> tuple[Any, list[str] | None, list[int]]:
    """A user's data module, set up for `stage`, with its class names and its images' size."""
    data = build("data", section, LightningDataModule)
    data.trainer = trainer
    # Ranks that a launcher started are here together, before they can talk to each other.
    with FileLock(Path(tempfile.gettempdir(), f"fusezoo-data-{Path.home().name}.lock")):
        data.prepare_data()
    data.setup(stage)
    hook = {"fit": "train", "validate": "val"}.get(stage, stage) + "_dataloader"
    name = section["_target_"]
    if getattr(type(data), hook) is getattr(LightningDataModule, hook) and hook not in vars(data):
        raise UserError(f"{name} has no {hook}().")
    batch = next(iter(getattr(data, hook)()), None)
    batch = data.on_after_batch_transfer(data.on_before_batch_transfer(batch, 0), 0)
    if not _is_labelled(batch):
        raise UserError(
            f"{name} must give batches of (images, labels): floats of shape (N, C, H, W), "
            "and N class indices of dtype int64."
        )
    if (channels := batch[0].shape[1]) != 3:
        raise UserError(
            f"Models take pictures of 3 channels, and {name} gives {channels}. "
            "Repeat a grey one, as torchvision's Grayscale(3) does."
        )
    classes, count = getattr(data, "classes", None), getattr(data, "num_classes", None)
    classes = range(count) if classes is None and count else classes
    return data, None if classes is None else list(map(str, classes)), list(batch[0].shape[2:])


def _is_labelled(batch: Any) -> bool:
    if not isinstance(batch, list | tuple) or list(map(torch.is_tensor, batch)) != [True, True]:
        return False
    images, labels = batch
    shaped = images.ndim == 4 and labels.shape == images.shape[:1]
    return shaped and images.is_floating_point() and labels.dtype == torch.int64
