"""The evaluation view of a picture, computed as the weights' authors computed it."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from zoo.ops.image.resize import resize_picture
from zoo.weights.preprocessing import Preprocessing

# Resizing the short side of a thinner strip would take memory without bound.
MAX_ASPECT = 32


def preprocess(picture: Image.Image, preprocessing: Preprocessing) -> Tensor:
    """A model's input for one picture: fp32, of shape (3, H, W)."""
    pixels = np.array(centre_view(picture.convert("RGB"), preprocessing))
    image = torch.from_numpy(pixels).permute(2, 0, 1)
    scale, bias = normalisation(preprocessing)
    image = image.flip(0) if preprocessing.bgr else image
    return image * scale.view(3, 1, 1) + bias.view(3, 1, 1)


def normalisation(preprocessing: Preprocessing) -> tuple[Tensor, Tensor]:
    """The scale and bias that take each channel from 0–255 to the model's range."""
    mean, std = torch.tensor([preprocessing.mean, preprocessing.std], dtype=torch.float64)
    return (1 / (255 * std)).float(), (-mean / std).float()


def centre_view(picture: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    """The part of a picture that a model is evaluated on."""
    short = min(picture.size)
    longest = MAX_ASPECT * short * max(preprocessing.shape) // min(preprocessing.shape)
    if preprocessing.fit == "crop" and max(picture.size) > longest:
        width, height = (min(side, longest) for side in picture.size)
        left, top = round((picture.width - width) / 2), round((picture.height - height) / 2)
        picture = picture.crop((left, top, left + width, top + height))
    where = window(picture.height, picture.width, preprocessing)
    return resize_picture(
        picture, where, preprocessing.size, preprocessing.interpolation, preprocessing.antialias
    )


def window(height: int, width: int, preprocessing: Preprocessing) -> list[int]:
    """The height and width to resize a picture to, and the top and left of the input in that.

    The rounding is torchvision's and timm's.
    """
    shape, sides = preprocessing.shape, [height, width]
    # The axis on which the picture is relatively the shorter.
    short = int(width * shape[0] < height * shape[1])
    if preprocessing.fit == "squash":
        sides = list(shape)
    elif preprocessing.fit == "pad":
        sides = [max(round(shape[1 - short] * side / sides[1 - short]), 1) for side in sides]
    else:
        covered = preprocessing.resize * shape[short] // min(shape)
        sides = [covered * side // sides[short] for side in sides]
    return [*sides, *(round((side - size) / 2) for side, size in zip(sides, shape, strict=True))]
