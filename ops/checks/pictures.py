"""Calls of the input pipeline's ops."""

import torch
from torch import Tensor

from zoo.ops.checks.harness import Case
from zoo.ops.image.crop_resize import Size, crop_resize
from zoo.ops.image.recolour import recolour_
from zoo.ops.image.resize import resize

# Interleaved, planar and grey pictures; boxes that shrink, grow, overhang and are one pixel.
_CROPS = (
    (0, 40, 53, 3, 1, 3, 5, 31, 45, 2),
    (0, 40, 53, 3, 1, 0, 0, 40, 53, 1),
    (6361, 37, 29, 1, 37 * 29, 20, 2, 9, 27, 1),
    (9580, 28, 28, 1, 0, -3, 2, 28, 28, 0),
    (9580, 28, 28, 1, 0, 4, -4, 17, 17, 3),
    (10361, 1, 1, 3, 1, 0, 0, 1, 1, 0),
)
_WINDOWS = (
    (0, 40, 53, 3, 1, 20, 26, 2, 4),
    (6361, 37, 29, 1, 37 * 29, 50, 39, 16, 11),
    (9580, 28, 28, 1, 0, 9, 17, -4, 0),
)


def _resize_case(interpolation: str, size: Size) -> Case:
    def constants() -> list[Tensor]:
        return [torch.randint(256, (10364,), dtype=torch.uint8), torch.tensor(_WINDOWS)]

    def call(_: Tensor, pixels: Tensor, windows: Tensor) -> Tensor:
        return resize(pixels, windows, size, 4, interpolation)

    return Case(f"resize {interpolation}", call, lambda: [torch.zeros(1)], constants=constants)


def _crop_case(size: Size, bgr: bool) -> Case:
    def constants() -> list[Tensor]:
        pixels = torch.randint(256, (10364,), dtype=torch.uint8)
        return [pixels, torch.tensor(_CROPS), (1 + torch.rand(3)) / 100, -torch.rand(3)]

    def call(like: Tensor, pixels: Tensor, crops: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        return crop_resize(pixels, crops, scale, bias, size, bgr, like.dtype)

    name = f"crop_resize to {size}{', bgr' * bgr}"
    return Case(name, call, lambda: [torch.zeros(1)], constants=constants)


CASES = [
    _crop_case(17, bgr=False),
    _crop_case((5, 23), bgr=True),
    _resize_case("bicubic", 17),
    _resize_case("bilinear", (19, 7)),
    Case(
        "recolour",
        lambda _, pixels: recolour_(pixels.clone()),
        lambda: [torch.zeros(1)],
        constants=lambda: [torch.randint(256, (3 * 1001,), dtype=torch.uint8)],
    ),
]
