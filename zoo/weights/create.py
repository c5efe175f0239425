"""Build a model, with or without trained weights."""

import logging
import os
from collections.abc import Sequence
from typing import Any

from torch import nn

from zoo.models import build_model
from zoo.weights import imagenet
from zoo.weights.fitting import load_strictly
from zoo.weights.record import Weights
from zoo.weights.sources import read_weights

log = logging.getLogger(__name__)


def create_model(
    name: str,
    num_classes: int | None = None,
    weights: str | os.PathLike[str] | None = None,
    frozen_bn: bool = False,
    **options: Any,
) -> nn.Module:
    """Build one of `list_models()`, in training mode.

    Args:
        name: The architecture.
        num_classes: By default the weights' own count, or 1000 without weights. Another count than
            the weights' gives new heads.
        weights: `"pretrained"`, `"hf:owner/name"`, a file or a run folder. Loading is strict and
            runs no pickled code.
        frozen_bn: Freeze BN's statistics and affine terms, and use the frozen fusions.
        **options: The architecture's own, such as `width`. By default those of the weights.
    """
    found = None if weights is None else read_weights(name, weights, options)
    return assemble(name, found, num_classes, frozen_bn, **options)[0]


def load(path: str | os.PathLike[str]) -> nn.Module:
    """The trained model of a run folder, checkpoint or safetensors export, in eval mode."""
    return restore(read_weights(None, path))


def restore(weights: Weights) -> nn.Module:
    """The model just as the weights describe it, in eval mode."""
    model, _ = assemble(weights.model, weights, frozen_bn=weights.frozen_bn, **weights.options)
    return model.eval()


def assemble(
    name: str,
    weights: Weights | None,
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
    given = {k: v for k, v in {**options, "num_classes": num_classes}.items() if v is not None}
    # Auxiliary heads are a choice of the training recipe, which the weights do not make.
    implied = {k: v for k, v in weights.options.items() if k != "aux_logits"} if weights else {}
    options = {"num_classes": imagenet.CLASS_COUNT, **implied, **given}
    model = build_model(name, frozen_bn=frozen_bn, **options)
    if weights is not None:
        count = options["num_classes"]
        new_heads = getattr(model, "heads", ()) if _other_classes(weights, count, classes) else ()
        load_strictly(model, weights, options, new_heads)
        if new_heads:
            log.warning(
                "New heads (%s) for %d classes replace the weights' own, which were for %d others.",
                ", ".join(new_heads),
                count,
                weights.options["num_classes"],
            )
    return model, options


def _other_classes(weights: Weights, count: int, classes: Sequence[str] | None) -> bool:
    if count != weights.options.get("num_classes", count):
        return True
    if classes is None or weights.classes is None:
        return False
    return list(classes) not in (weights.classes, weights.synsets)
