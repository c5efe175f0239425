"""What a loaded model carries for prediction from Python: its class names and its transform."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from PIL import Image
from torch import Tensor, nn

from zoo.errors import UserError
from zoo.pictures import decode, load_picture
from zoo.weights.preprocess import preprocess
from zoo.weights.preprocessing import Preprocessing
from zoo.weights.vocabulary import Vocabulary

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Transform:
    """From a picture or its path to a model's (3, H, W) input, as `zoo predict` does it."""

    preprocessing: Preprocessing
    refusal: str = ""

    def __call__(self, picture: Image.Image | str | os.PathLike[str]) -> Tensor:
        if self.refusal:
            raise UserError(self.refusal)
        steps = self.preprocessing
        if isinstance(picture, Image.Image):
            return preprocess(decode(picture, 1, steps), steps)
        return preprocess(load_picture(picture, steps), steps)


def equip(
    model: nn.Module, classes: list[str] | None, preprocessing: Preprocessing, refusal: str = ""
) -> None:
    """Set `classes`, `preprocessing` and `transform`, without hiding a network's own attributes."""
    values = {
        "classes": classes,
        "preprocessing": preprocessing,
        "transform": Transform(preprocessing, refusal),
    }
    for name, value in values.items():
        if hasattr(model, name):
            log.info("The network has its own '%s', so ours is its 'zoo_%s'.", name, name)
            name = f"zoo_{name}"
        setattr(model, name, value)


def equip_for_text(model: Any, classes: list[str] | None, saved: Mapping[str, Any] | None) -> None:
    """Set `vocabulary` and `classes`. A language model's classes are its tokens."""
    model.vocabulary = Vocabulary.from_dict(saved) if saved else None
    model.classes = classes or (model.vocabulary and model.vocabulary.tokens)
