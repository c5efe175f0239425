"""The strong augmentation policy, for a whole batch on its device.

It is torchvision's `TrivialAugmentWide` and `RandomErasing`. Those take one set of parameters a
call, and draw them from the global generator; here each picture has its own, from its own key.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2 import functional as vision

from zoo.data.images.pipeline.transfer import upload
from zoo.data.randomness import uniform

ERASING_CHANCE = 0.1


def _blend(images: Tensor, base: Tensor | float, amount: Tensor) -> Tensor:
    return (images + 0.99 * amount * (images - base)).clamp(0, 1)


def _contrast(images: Tensor, amount: Tensor) -> Tensor:
    return _blend(images, vision.rgb_to_grayscale(images).mean((1, 2, 3), keepdim=True), amount)


def _sharpness(images: Tensor, amount: Tensor) -> Tensor:
    # torchvision's own uploads its filter on each call, which waits for the step.
    blurred = images.clone()
    if min(images.shape[2:]) > 2:
        inner = blurred[..., 1:-1, 1:-1]
        inner.mul_(4 / 13).add_(F.avg_pool2d(images, 3, stride=1), alpha=9 / 13)
    return _blend(images, blurred, amount)


def _posterize(images: Tensor, amount: Tensor) -> Tensor:
    levels = 2 ** (8 - (6 * amount.abs()).round())
    return torch.minimum((images * levels).floor(), levels - 1) / levels


# Each takes images in 0–1, and amounts in -1 to 1 of shape (N, 1, 1, 1).
COLOUR_CHANGES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "brightness": lambda images, amount: _blend(images, 0.0, amount),
    "colour": lambda images, amount: _blend(images, vision.rgb_to_grayscale(images), amount),
    "contrast": _contrast,
    "sharpness": _sharpness,
    "posterize": _posterize,
    "solarize": lambda images, amount: torch.where(images >= 1 - amount.abs(), 1 - images, images),
    "autocontrast": lambda images, _: vision.autocontrast(images),
    "equalize": lambda images, _: vision.equalize(images),
}
WARPS = ("shear_x", "shear_y", "translate_x", "translate_y", "rotate")
CHANGES = (*WARPS, *COLOUR_CHANGES, "identity")


def trivial_augment(images: Tensor, key: int, places: np.ndarray) -> Tensor:
    """Give each of the fp32 images in 0–1 one change, at a strength drawn uniformly."""
    change, amount = uniform(key, places, 2)
    return apply_changes(images, (change * len(CHANGES)).astype(np.int64), 2 * amount - 1)


def apply_changes(images: Tensor, changes: np.ndarray, amounts: np.ndarray) -> Tensor:
    """Apply `CHANGES[changes[i]]` to image i. Images with the same change go together."""
    order = changes.argsort(kind="stable")
    counts = np.bincount(changes, minlength=len(CHANGES)).tolist()
    warped = sum(counts[: len(WARPS)])
    counts = [warped, *counts[len(WARPS) :]]
    there, back = upload(np.stack([order, order.argsort()]), images.device)
    groups = list(images[there].contiguous().split(counts))
    strengths = upload(amounts[order].astype(np.float32), images.device).view(-1, 1, 1, 1)
    if warped:
        groups[0] = _warp(groups[0], changes[order[:warped]], amounts[order[:warped]])
    per_change = zip(COLOUR_CHANGES.values(), strengths.split(counts)[1:], strict=False)
    for group, (change, strength) in enumerate(per_change, start=1):
        if counts[group]:
            groups[group] = change(groups[group], strength)
    return torch.cat(groups)[back]


def _warp(images: Tensor, warps: np.ndarray, amounts: np.ndarray) -> Tensor:
    shear_x, shear_y, move_x, move_y, turn = (warps == np.arange(len(WARPS))[:, None]) * amounts
    cos, sin = np.cos(turn * np.radians(135)), np.sin(turn * np.radians(135))
    reach = 2 * 32 / 224  # torchvision's 32 pixels, as a share of the side, in grid units
    height, width = images.shape[2:]
    wide = width / height  # The grid spans -1 to 1 on both axes, which would bend a rotation.
    matrices = np.array(
        [
            [cos, (0.99 * shear_x - sin) / wide, -reach * move_x],
            [(0.99 * shear_y + sin) * wide, cos, -reach * move_y],
        ]
    )
    theta = upload(matrices.transpose(2, 0, 1).astype(np.float32), images.device)
    # Elementwise, where `affine_grid`'s matrix product would round to TF32 if that is allowed.
    y, x = ((2 * torch.arange(n, device=images.device) + 1) / n - 1 for n in (height, width))
    along_x, along_y, origin = theta.view(-1, 1, 1, 2, 3).unbind(-1)
    grid = along_x * x.view(1, -1, 1) + along_y * y.view(-1, 1, 1) + origin
    return F.grid_sample(images, grid, mode="bilinear", align_corners=False)


def erase(images: Tensor, key: int, places: np.ndarray) -> Tensor:
    """Zero a rectangle, of 2% to a third of the area, in some of the normalised images."""
    chance, area, shape, down, across = uniform(key, places, 5)
    height, width = images.shape[2:]
    size = np.array([[height], [width]])
    area = height * width * (0.02 + 0.31 * area) * (chance < ERASING_CHANCE)
    aspect = 3.3 ** (2 * shape - 1)
    sides = np.rint(np.sqrt([area * aspect, area / aspect])).clip(max=size)
    starts = np.floor([down, across] * (size - sides + 1))
    axis = np.arange(max(height, width))
    inside = (starts[..., None] <= axis) & (axis < (starts + sides)[..., None])
    rows, columns = upload(inside, images.device)
    return images.masked_fill(rows[:, None, :height, None] & columns[:, None, None, :width], 0)
