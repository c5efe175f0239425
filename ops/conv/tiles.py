"""The tiles in which the 1×1 kernels take a shape, for `choose`."""

from typing import NamedTuple

import torch
from torch import Tensor

from zoo.ops.image.layout import padded, pixels
from zoo.ops.runtime import card
from zoo.ops.runtime.backend import compute_dtype, use_kernels

# As in pointwise_forward.cu.
_CHUNK = 64
# Of a multiprocessor, less what two blocks reserve.
_SHARED_BYTES = 226 << 10


class Tiling(NamedTuple):
    """The fields of those names in the kernels' parameters."""

    tile: list[int]
    partials: int
    stages: int = 2


def available(x: Tensor, family: str = "1x1") -> bool:
    """Whether a family of the matrix kernels runs on `x`."""
    if compute_dtype(x) not in (torch.float16, torch.bfloat16) or torch.compiler.is_compiling():
        return False
    return use_kernels(x, family)


def _partials(x: Tensor, height: int, columns: int, blocks: int) -> int:
    """The fewest that fill the GPU and finish as soon."""
    tiles = -(-pixels(x) // height)
    most = max(1, blocks * card.of(x.device).multiprocessors // columns)
    return -(-tiles // -(-tiles // most))


def forward_pays(x: Tensor, outputs: int) -> bool:
    """For a layer whose backward pass is left to cuBLAS."""
    return padded(x.shape[1]) * outputs <= 1 << 16


def forward_tiling(x: Tensor, outputs: int, adds: bool) -> Tiling:
    inputs = padded(x.shape[1])
    if outputs <= 64:
        tile, stages = [128, 64, 256, 2], 4 if inputs >= 240 else 3
    elif pixels(x) < 64 * card.of(x.device).multiprocessors:
        tile, stages = [64, 128, 256, 2], 3
    elif outputs <= 128:
        tile, stages = [128, 128, 256, 1], 2 if adds else 4
    else:
        tile, stages = [128, 256, 256, 1], 2
    height, width, _, blocks = tile
    lines = stages * height * (1 + adds) + min(stages, -(-inputs // _CHUNK)) * width
    elements = height * (width + 8) + lines * (_CHUNK + 8)
    blocks = min(blocks, _SHARED_BYTES // (elements * x.element_size()))
    return Tiling(tile, _partials(x, height, -(-outputs // width), blocks), stages)


def backward_tiling(x: Tensor, outputs: int, pending: bool) -> Tiling | None:
    inputs, blocks = padded(x.shape[1]), 1
    long = -inputs % 256 <= 32
    if outputs <= 64:
        tile, blocks = ([32, 64, 256, 256], 1) if long else ([64, 64, 64, 256], 2)
    elif outputs <= 128 and (pending or inputs <= 512):
        tile = [32, 128, 256, 256] if long else [64, 128, 128, 256]
    elif outputs <= 256 and inputs <= 64:
        tile = [64, 256, 64, 256]
    elif outputs <= 256 and (inputs <= 128 or (long and inputs <= 256)):
        tile = [32, 256, 128, 256]
    elif outputs <= 512 and inputs <= (128 if pending else 64):
        tile = [32, 512, 64, 256]
    else:
        return None
    return Tiling(tile, _partials(x, tile[0], -(-inputs // tile[2]), blocks))
