"""timm's layout: torchvision's keys, with the preprocessing in a `config.json` beside them."""

import json
import math
from pathlib import Path
from typing import Any

from torch import Tensor

from zoo.errors import UserError
from zoo.weights import hub, imagenet
from zoo.weights.preprocessing import Preprocessing
from zoo.weights.record import Weights

PRETRAINED = {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "timm/resnet50.a1_in1k"}

# At 224 px, from the model cards. config.json does not carry them.
_PUBLISHED = {
    "resnet18.a1_in1k": {"top1": 0.7149, "top5": 0.9007},
    "resnet50.a1_in1k": {"top1": 0.8038, "top5": 0.9460},
}


def recognise(state: dict[str, Tensor], path: Path) -> Weights | None:
    """Describe the weights at `path`, if timm's config lies beside them."""
    config_path = path.with_name(hub.CONFIG_FILE)
    if path.name not in hub.WEIGHT_FILES or not config_path.is_file():
        return None
    try:
        config = json.loads(config_path.read_bytes())
        if not isinstance(config, dict) or "architecture" not in config:
            return None
        # Older configs are flat. In newer ones the top level overrides the inner table.
        return _describe(state, str(path), {**config.get("pretrained_cfg", {}), **config})
    except KeyError as error:
        raise UserError(f"{config_path} lacks {error}. Download it again.") from error
    except (ValueError, TypeError, OSError) as error:
        raise UserError(f"Cannot use {config_path}: {error}.") from error


def _describe(state: dict[str, Tensor], source: str, config: dict[str, Any]) -> Weights:
    model, count = str(config["architecture"]), int(config["num_classes"])
    if config.get("global_pool", "avg") != "avg":
        raise ValueError(f"it asks for '{config['global_pool']}' pooling, and we have the average")
    classes = _class_names(config, count)
    is_imagenet = count == imagenet.CLASS_COUNT and classes in (None, imagenet.synsets())
    return Weights(
        model,
        state,
        source,
        {"num_classes": count},
        preprocessing=_preprocessing(config),
        classes=imagenet.names() if is_imagenet else classes,
        synsets=imagenet.synsets() if is_imagenet else None,
        published=dict(_PUBLISHED.get(f"{model}.{config.get('tag')}", {})) if is_imagenet else {},
    )


def _class_names(config: dict[str, Any], count: int) -> list[str] | None:
    names = config.get("label_names", config.get("labels"))
    if not names:
        return None
    if isinstance(names, dict):
        names = [names.get(str(index), index) for index in range(count)]
    if len(names) != count:
        raise ValueError(f"it has {len(names)} label names for {count} classes")
    return [str(name) for name in names]


def _preprocessing(config: dict[str, Any]) -> Preprocessing:
    channels, height, width = config["input_size"]
    mean, std = tuple(map(float, config["mean"])), tuple(map(float, config["std"]))
    crop = float(config.get("crop_pct") or 0.875)
    interpolation = config.get("interpolation", "bicubic")
    if (channels, len(mean), len(std)) != (3, 3, 3) or height != width or height < 1:
        raise ValueError("only square inputs with three channels are supported")
    if config.get("crop_mode", "center") != "center" or not 0 < crop <= 1:
        raise ValueError("only a centre crop is supported")
    if interpolation not in ("bilinear", "bicubic"):
        raise ValueError("only bilinear and bicubic interpolation are supported")
    return Preprocessing(int(height), math.floor(height / crop), interpolation, True, mean, std)
