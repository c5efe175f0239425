"""What a loaded model carries for prediction from Python: its class names and its transform."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from zoo.errors import UserError
from zoo.models.qrnn_classifier import PADDING, QRNNClassifier
from zoo.pictures import decode, load_picture
from zoo.weights.evaluation_view import preprocess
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


@dataclass(frozen=True)
class TextTransform:
    """From strings to a classifier's (texts, length) tokens, as `zoo predict` does it."""

    vocabulary: Vocabulary
    max_tokens: int

    def __call__(self, texts: Sequence[str]) -> Tensor:
        listed = [texts] if isinstance(texts, str) else texts
        return torch.from_numpy(pad_tokens(self.encode(listed)[0]))

    def encode(self, texts: Sequence[str]) -> tuple[list[np.ndarray], int]:
        """The tokens of each text, and how many texts had to lose their middle."""
        tokens = list(self.vocabulary.encode_texts(map(str.strip, texts)))
        long = [index for index, ids in enumerate(tokens) if len(ids) > self.max_tokens]
        for index in long:
            start, surplus = self.max_tokens // 2, len(tokens[index]) - self.max_tokens
            tokens[index] = np.delete(tokens[index], np.s_[start : start + surplus])
        return tokens, len(long)

    def describe_cut(self, count: int) -> str:
        return (
            f"{count:,} texts have more than model.max_tokens={self.max_tokens} tokens, and are "
            "read without their middle"
        )


def pad_tokens(tokens: Sequence[np.ndarray], length: int = 1) -> np.ndarray:
    """A row for each text, of at least that `length`."""
    padded = np.full((len(tokens), max([length, *map(len, tokens)])), PADDING, np.int64)
    for row, ids in zip(padded, tokens, strict=True):
        row[: len(ids)] = ids
    return padded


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
    """Set `vocabulary`, `classes` and a classifier's `transform`."""
    model.vocabulary = vocabulary = Vocabulary.from_dict(saved) if saved else None
    model.classes = classes
    if vocabulary and isinstance(model, QRNNClassifier):
        model.transform = TextTransform(vocabulary, model.max_tokens)
    elif vocabulary:
        model.classes = vocabulary.tokens
