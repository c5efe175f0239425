"""timm's networks, its `config.json`, and the checkpoints of its training script."""

import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from zoo.errors import UserError, unknown_name
from zoo.weights import hub, names
from zoo.weights.files import arguments
from zoo.weights.preprocessing import Preprocessing
from zoo.weights.record import Notes, Weights

log = logging.getLogger(__name__)

#: Our networks that are also timm's, key for key, and the release that `pretrained` means.
PRETRAINED = {f"resnet{depth}": f"timm/resnet{depth}.a1_in1k" for depth in (18, 34, 50, 101)}

# At 224 px, from the model cards. config.json does not carry them.
_PUBLISHED = {
    "resnet18.a1_in1k": {"top1": 0.7149, "top5": 0.9007},
    "resnet50.a1_in1k": {"top1": 0.8038, "top5": 0.9460},
}
# timm's defaults for those networks, which load without it.
_RESNET_INPUT = {
    "input_size": (3, 224, 224),
    "crop_pct": 0.95,
    "interpolation": "bicubic",
    "mean": Preprocessing.mean,
    "std": Preprocessing.std,
}
# Arguments of `create_model` that read files or make something other than a classifier.
_RESERVED = ("pretrained", "checkpoint_path", "cache_dir", "features_only", "device", "dtype")
_PLAIN = {"global_pool": "avg", "in_chans": 3, "act_layer": "relu", "output_stride": 32}


def check_name(name: str) -> None:
    library, architecture = _library(name), names.architecture(name)
    if not library.is_model(architecture):
        error = unknown_name("timm model", architecture, library.list_models())
        hint = str(error).partition(" Choose")[0]
        raise UserError(f"{hint} timm.list_models() has them all.")
    known = library.list_pretrained(f"{architecture}.*")
    if names.release(name) and name.removeprefix("timm/") not in known:
        tags = [tagged.partition(".")[2] for tagged in known]
        raise unknown_name(f"release of timm's {architecture}", names.release(name), tags)


def build(name: str, options: Mapping[str, Any], pretrained: bool = False) -> nn.Module:
    if reserved := [key for key in options if key.startswith(_RESERVED)]:
        raise UserError(f"{name} takes no option {reserved[0]}. Weights come from weights=.")
    return _library(name).create_model(name.removeprefix("timm/"), pretrained, **options)


def default_preprocessing(name: str, options: Mapping[str, Any]) -> Preprocessing:
    return _preprocessing(_defaults(name) | _input_size(options), name)


def download(name: str, options: Mapping[str, Any]) -> tuple[dict[str, Tensor], Notes]:
    """Let timm load its release, since only it knows how each one's keys and shapes convert."""
    config = _defaults(name)
    if not (config.get("hf_hub_id") or config.get("url")):
        raise UserError(f"timm has no pretrained weights for {name}. Give a file as weights=FILE.")
    options = {k: v for k, v in options.items() if v is not None and k != "num_classes"}
    repo = config.get("hf_hub_id") or ""
    hub.check_cached(repo)
    try:
        model = build(name, options, pretrained=True)
    except UserError:
        raise
    except Exception as error:  # The type of a network error depends on the hub's HTTP client.
        if isinstance(error, RuntimeError) and "state_dict" in str(error):
            given = ", ".join(f"{key}={value}" for key, value in options.items())
            raise UserError(f"The pretrained weights of {name} do not fit {given}.") from error
        if not repo:
            where = f"Cannot download {config['url']}. Fetch it elsewhere, and give it as weights=."
            raise UserError(where) from error
        raise hub.explain(error, repo) from error
    config |= {**_input_size(options), "architecture": names.architecture(name)}
    return model.state_dict(), _from_config(config, name)


def read(content: Any, path: Path, model: str | None) -> Notes | None:
    config = hub.config_beside(path)
    if "architecture" in config:
        # Older configs are flat. In newer ones the top level overrides the inner table.
        return _from_config({**config.get("pretrained_cfg", {}), **config}, path)
    if isinstance(content, Mapping) and content.keys() >= {"arch", "version", "state_dict"}:
        return _from_training(content, path, model)
    return None


def describe(weights: Weights) -> dict[str, Any] | None:
    """The `config.json` with which timm rebuilds and feeds the network, if it can."""
    steps, theirs = weights.preprocessing, names.maker(weights.model) == "timm"
    architecture = names.architecture(weights.model)
    options = {key: value for key, value in weights.options.items() if key != "num_classes"}
    same = architecture in PRETRAINED and not options
    # timm cannot reverse the channels, and it pads with the mean colour where we pad with black.
    if not (theirs or same) or steps is None or steps.bgr or steps.fit == "pad":
        return None
    if weights.task == "regression":  # timm would leave the outputs standardised.
        return None
    usual = _defaults(weights.model) if theirs else {"first_conv": "conv1", "classifier": "fc"}
    share = min(steps.shape) / steps.resize if steps.fit == "crop" else 1.0
    if steps.fit == "crop" and math.floor(min(steps.shape) / share) < steps.resize:
        share = math.nextafter(share, 0)
    count = weights.options["num_classes"]
    config = {
        "architecture": architecture,
        "num_classes": count,
        "label_names": weights.classes if len(weights.classes or ()) == count else None,
        "model_args": options,
        "pretrained_cfg": {
            "input_size": [3, *steps.shape],
            "fixed_input_size": usual.get("fixed_input_size", False),
            # The layers that timm replaces for another `in_chans` or `num_classes`.
            **{key: usual.get(key) for key in ("first_conv", "classifier")},
            "interpolation": steps.interpolation,
            "crop_pct": share,
            "crop_mode": "center" if steps.fit == "crop" else "squash",
            "mean": list(steps.mean),
            "std": list(steps.std),
            "num_classes": count,
        },
    }
    return {key: value for key, value in config.items() if value}


def _library(name: str) -> ModuleType:
    try:
        import timm
    except ImportError:
        raise UserError(f"{name} needs timm: pip install timm.") from None
    return timm


def _defaults(name: str) -> dict[str, Any]:
    check_name(name)
    models, short = _library(name).models, name.removeprefix("timm/")
    current = models.get_deprecated_models().get(short) or short
    try:
        config = models.get_pretrained_cfg(current)
    except RuntimeError:
        raise UserError(
            f"timm maps {short} to {current}, a release that it no longer has. "
            f"Use model=timm/{current.partition('.')[0]}."
        ) from None
    return config.to_dict() if config else dict(_RESNET_INPUT, crop_pct=0.875)


def _input_size(options: Mapping[str, Any]) -> dict[str, Any]:
    size = options.get("img_size")
    sides = size if isinstance(size, list | tuple) else (size, size)
    return {"input_size": (3, *sides)} if size else {}


def _options(architecture: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that set a network apart. Only for the ResNets do we know the defaults."""
    plain = _PLAIN if architecture in PRETRAINED else {"in_chans": 3}
    return {k: v for k, v in given.items() if v not in (None, plain.get(k)) and k != "num_classes"}


def _from_config(config: dict[str, Any], source: object) -> Notes:
    architecture = config["architecture"].partition(".")[0]
    given = dict(config.get("model_args") or {})
    # timm writes the pooling for information, also where its networks take no such argument.
    if config.get("global_pool") in ("max", "avgmax", "catavgmax"):
        given.setdefault("global_pool", config["global_pool"])
    if config.get("fixed_input_size"):
        given.setdefault("img_size", config["input_size"][-1])
    labels = config.get("label_names") or config.get("labels")
    if isinstance(labels, dict):
        labels = [labels.get(str(index), index) for index in range(config["num_classes"])]
    return Notes(
        f"timm/{architecture}",
        _options(architecture, given),
        preprocessing=_preprocessing(config | _input_size(given), source),
        classes=[str(label) for label in labels] if labels else None,
        natural_order=True,
        published=dict(_PUBLISHED.get(f"{architecture}.{config.get('tag')}", {})),
    )


def _from_training(content: Mapping[str, Any], path: Path, model: str | None) -> Notes:
    """Without `args`, `arch` is only a class's name. What `args` leaves open is timm's default."""
    args = {key: value for key, value in arguments(content).items() if value not in (None, "")}
    part = "state_dict_ema" if content.get("state_dict_ema") else "state_dict"
    # A model from the hub is named as in hf-hub:timm/resnet18.a1_in1k.
    source, _, trained = str(args.get("model", "")).rpartition("/")
    recorded = f"timm/{trained}" if trained and (not source or source.endswith(":timm")) else None
    known = recorded or model or ""
    defaults = dict(_RESNET_INPUT, crop_pct=0.875)
    if names.architecture(known) in PRETRAINED:
        defaults = _RESNET_INPUT
    if names.maker(known) == "timm":
        with suppress(UserError):  # timm is absent, or the network was the script's own.
            defaults = _defaults(known)
    keys = {key: args[key] for key in (*_RESNET_INPUT, "crop_mode") if key in args}
    given = {"global_pool": args.get("gp"), "bn_eps": args.get("bn_eps")}
    given |= args.get("model_kwargs") or {}
    class_map = args.get("class_map")
    return Notes(
        recorded,
        _options(names.architecture(known), given),
        part,
        _preprocessing(defaults | _input_size(given) | _input_size(args) | keys, path),
        assumed="" if "mean" in args else "timm's default preprocessing where args has none",
        unknown_order=f"was trained with the class map {class_map}" if class_map else "",
        natural_order=True,
    )


def _preprocessing(config: Mapping[str, Any], source: object) -> Preprocessing:
    channels, height, width = config["input_size"]
    if channels != 3 or height != width:
        raise UserError(
            f"{source} is for inputs of {channels}×{height}×{width}, "
            "and only square ones with three channels are supported."
        )
    crop, mode = float(config.get("crop_pct") or 0.875), config.get("crop_mode") or "center"
    fit = {"center": "crop", "squash": "squash", "border": "pad"}[mode]
    asked = config.get("interpolation", "bicubic")
    interpolation = asked if asked in ("bilinear", "bicubic") else "bicubic"
    exact = crop <= 1 if fit == "crop" else (fit, crop) == ("squash", 1)
    if not exact or interpolation != asked:
        log.warning(
            "%s asks for crop_mode=%s, crop_pct=%s and %s interpolation. Using the nearest that "
            "we have, fit=%s and %s, so scores may differ a little from timm's.",
            *(source, mode, crop, asked, fit, interpolation),
        )
    keys = {"size": height, "resize": max(math.floor(height / crop), height), "fit": fit}
    return Preprocessing(interpolation=interpolation).with_keys(
        keys | {"mean": list(config["mean"]), "std": list(config["std"])}
    )
