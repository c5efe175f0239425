"""Build a model, with or without trained weights."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from zoo.errors import UserError
from zoo.models import list_models
from zoo.weights import imagenet, networks
from zoo.weights.classes import Classes, read_classes
from zoo.weights.fitting import load_strictly
from zoo.weights.heads import as_two_classes
from zoo.weights.preprocessing import Preprocessing, states_scale
from zoo.weights.record import Weights
from zoo.weights.sources import read_weights
from zoo.weights.transform import equip, equip_for_text
from zoo.weights.units import InUnits

log = logging.getLogger(__name__)


def create_model(
    name: str,
    num_classes: int | None = None,
    weights: str | os.PathLike[str] | None = None,
    frozen_bn: bool = False,
    **options: Any,
) -> nn.Module:
    """Build a network, in training mode. An image model has `classes` and `transform`.

    Args:
        name: One of `list_models()`, `torchvision/NAME`, `timm/NAME`, or the import path of a
            function or class that takes `num_classes` and `options`.
        num_classes: By default the weights' own count, or 1000 without weights. Another count than
            the weights' gives new heads.
        weights: `"pretrained"`, `"hf:owner/name"`, a file or a run folder. Loading is strict and
            runs no pickled code.
        frozen_bn: Freeze BN's statistics and affine terms, and use the frozen fusions.
        **options: The architecture's own, such as `width`. By default those of the weights.
    """
    found = None if weights is None else read_weights(name, weights, options)
    model, options = assemble(name, found, num_classes, frozen_bn, **options)
    if found and options["num_classes"] == found.options.get("num_classes"):
        _apply_targets(model, found)
    return model


def load(
    path: str | os.PathLike[str],
    trust: bool = False,
    *,
    model: str | None = None,
    classes: Classes | None = None,
    preprocessing: Mapping[str, Any] | None = None,
) -> nn.Module:
    """A trained model, in eval mode, with its `classes` and `transform`, or its `vocabulary`.

    Args:
        path: A run folder, checkpoint or safetensors export, or anything else that `weights` takes.
        trust: Import and call the network that the file names by its import path.
        model: The network, for a file that does not name it.
        classes: The names of the outputs, or a file of them, in place of the weights' own.
        preprocessing: Fields such as `size` and `mean`, in place of the weights' own.
    """
    weights = read_weights(model, path, trust=trust)
    return restore(override(weights, classes, preprocessing))[0]


def override(
    weights: Weights, classes: Classes | None, preprocessing: Mapping[str, Any] | None
) -> Weights:
    """The weights with what the user says of them. An image model's get a preprocessing."""
    names, keys = read_classes(classes), preprocessing or {}
    reads_text = weights.model == "qrnn"
    if reads_text and any(value is not None for value in keys.values()):
        raise UserError("qrnn reads text. Leave out preprocessing.*.")
    if names and weights.task == "language":
        raise UserError("qrnn reads text, and its outputs are tokens. Leave out classes=.")
    count = weights.options.get("num_classes")
    binary = count == 1 and weights.task == "classification"
    if names and count and len(names) != count + binary:
        outputs = f"{count} outputs" if not binary else "one logit, for a negative and a positive"
        raise UserError(f"classes has {len(names)} names, and {weights.source} has {outputs}.")
    if names and names != weights.classes:
        weights = replace(weights, classes=names, synsets=None)
    if reads_text:
        return weights
    steps = (weights.preprocessing or Preprocessing()).with_keys(keys)
    unknown = "" if states_scale(keys) else weights.unknown_preprocessing
    return replace(weights, preprocessing=steps, unknown_preprocessing=unknown)


def restore(weights: Weights, /, **options: Any) -> tuple[nn.Module, dict[str, Any]]:
    """The model just as the weights describe it, in eval mode, and its options."""
    given = {key: value for key, value in options.items() if value is not None}
    options = {"num_classes": imagenet.CLASS_COUNT, **weights.options, **given}
    model = networks.build(weights.model, weights.frozen_bn, **options)
    load_strictly(model, weights, options)
    if weights.headless:
        raise UserError(
            f"{weights.source} {weights.headless}, so its outputs would mean nothing. "
            f"Fine-tune it first, which makes a new head: model={weights.model} weights=FILE."
        )
    if weights.model == "qrnn":
        equip_for_text(model, weights.classes, weights.vocabulary)
    else:
        steps = weights.preprocessing or Preprocessing()
        equip(model, weights.classes, steps, weights.preprocessing_refusal)
    _apply_targets(model, weights)
    return model.eval(), options


def assemble(
    name: str,
    weights: Weights | None,
    /,
    num_classes: int | None = None,
    frozen_bn: bool = False,
    classes: Sequence[str] | None = None,
    **options: Any,
) -> tuple[nn.Module, dict[str, Any]]:
    """Build a model around `weights`, and return it with every option that rebuilds it.

    The heads are new if `num_classes` or `classes` differ from the weights'. An option that is None
    counts as not given.
    """
    if num_classes is None and classes is not None:
        num_classes = len(classes)
    if weights and (weights.options.get("num_classes"), num_classes) == (1, 2):
        weights = as_two_classes(weights)
    given = {k: v for k, v in {**options, "num_classes": num_classes}.items() if v is not None}
    # Auxiliary heads are a choice of the training recipe, which the weights do not make.
    implied = {k: v for k, v in weights.options.items() if k != "aux_logits"} if weights else {}
    options = {"num_classes": imagenet.CLASS_COUNT, **implied, **given}
    if name in list_models() and options.get("stem") == "imagenet":
        del options["stem"]  # It is the only stem that timm's and torchvision's networks know.
    model = networks.build(name, frozen_bn, **options)
    refusal = ""
    if weights is not None and not _load(model, weights, options, classes):
        classes, refusal = classes or weights.classes, weights.preprocessing_refusal
    if name == "qrnn":
        equip_for_text(
            model, list(classes) if classes else None, weights.vocabulary if weights else None
        )
    else:
        steps = weights.preprocessing if weights else networks.default_preprocessing(name, options)
        equip(model, list(classes) if classes else None, steps or Preprocessing(), refusal)
    return model, options


def _apply_targets(model: nn.Module, weights: Weights) -> None:
    if "std" in weights.targets:
        model.register_forward_hook(InUnits(**weights.targets))
    if weights.targets.get("thresholds") and not hasattr(model, "thresholds"):
        model.thresholds = weights.targets["thresholds"]


def _load(
    model: nn.Module, weights: Weights, options: Mapping[str, Any], classes: Sequence[str] | None
) -> bool:
    """Load all that serves these classes, and tell whether the heads are new."""
    count = options["num_classes"]
    new_heads = networks.heads(model) if _other_classes(weights, count, classes) else ()
    load_strictly(model, weights, options, new_heads)
    if weights.headless:
        log.warning(
            "New heads (%s) for %d classes: %s %s.",
            *(", ".join(weights.absent), count, weights.source, weights.headless),
        )
    elif new_heads:
        log.warning(
            "New heads (%s) for %d classes replace the weights' own, which were for %d others.",
            *(", ".join(new_heads), count, weights.options["num_classes"]),
        )
    return bool(weights.headless or new_heads)


def _other_classes(weights: Weights, count: int, classes: Sequence[str] | None) -> bool:
    if count != weights.options.get("num_classes", count):
        return True
    if classes is None or "num_classes" not in weights.options:
        return False
    if weights.classes is None:
        if weights.unknown_order:
            return True
        return weights.natural_order and list(classes) != weights.order_classes(classes)
    return list(classes) not in (weights.classes, weights.synsets)
