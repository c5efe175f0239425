"""Our description of a model as JSON, which every export carries, and our safetensors layout."""

import json
from pathlib import Path

from torch import Tensor

from zoo.errors import UserError
from zoo.weights.preprocessing import Preprocessing
from zoo.weights.record import Weights

KEY = "fusezoo"
_VERSION = 2


def describe(weights: Weights) -> str:
    """All but the tensors, to store under `KEY` in an export's metadata."""
    return json.dumps(
        {
            "version": _VERSION,
            "model": weights.model,
            "options": weights.options,
            "frozen_bn": weights.frozen_bn,
            "preprocessing": weights.preprocessing and weights.preprocessing.to_dict(),
            "classes": weights.classes,
            "synsets": weights.synsets,
            "vocabulary": weights.vocabulary,
            "task": weights.task,
            "targets": weights.targets,
            "samples": weights.samples,
            **({"natural_order": True} if weights.natural_order else {}),
        }
    )


def restore(description: str, state: dict[str, Tensor], path: Path) -> Weights:
    """The inverse of `describe`."""
    try:
        fields = json.loads(description)
        if fields.pop("version") > _VERSION:
            raise ValueError("a newer fusezoo wrote it, so upgrade")
        if fields["preprocessing"]:
            fields["preprocessing"] = Preprocessing.from_dict(fields["preprocessing"])
        return Weights(state_dict=state, source=str(path), **fields)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UserError(f"Cannot use the metadata of {path}: {error}.") from error
