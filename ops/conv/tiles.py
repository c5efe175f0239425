"""Whether the 1×1 kernels take a shape on a card, and in which tiles, for `choose`."""

from typing import NamedTuple

import torch
from torch import Tensor

from zoo.ops.image.layout import ceil_div, padded, pixels
from zoo.ops.runtime import card
from zoo.ops.runtime.backend import compute_dtype, use_kernels

#: The share of the libraries' bytes that the kernels may move, on a card where they are not timed.
MOST_BYTES = 0.8
# As in pointwise_forward.cu.
_CHUNK, _PATTERN_BYTES = 64, 1024
# What the backward pass falls back on where a tile does not fit.
_SMALL_BACKWARD_TILES = ([64, 64, 64, 256], [32, 128, 128, 256], [32, 256, 64, 256])


class Tiling(NamedTuple):
    """The fields of those names in the kernels' parameters."""

    tile: list[int]
    partials: int
    stages: int = 2


class Layer(NamedTuple):
    """A 1×1 convolution, and the work around it that the kernels can take on."""

    x: Tensor
    outputs: int
    #: Whether a norm that trains follows, and whether a ReLU that masks the gradient does.
    trains: bool = False
    rectifies: bool = False
    #: Whether the input is pending, whether the kernels can finish it, and with a shortcut.
    pending: bool = False
    finishes: bool = False
    adds: bool = False

    @property
    def inputs(self) -> int:
        return padded(self.x.shape[1])


def available(x: Tensor, family: str = "1x1") -> bool:
    """Whether a family of the matrix kernels runs on `x`."""
    if compute_dtype(x) not in (torch.float16, torch.bfloat16) or torch.compiler.is_compiling():
        return False
    return use_kernels(x, family)


def tilings(layer: Layer) -> tuple[Tiling | None, Tiling | None]:
    """Of the forward and the backward pass. None leaves a pass to the libraries."""
    narrow = layer.inputs * layer.outputs <= 1 << 16
    for backward in (_backward(layer), None):
        forward = None
        if layer.trains and (backward or narrow):
            forward = _forward(layer, layer.adds and backward is not None)
        if card.of(layer.x.device).is_timed or _saves_bytes(layer, forward, backward):
            return forward, backward
    return None, None


def _partials(x: Tensor, height: int, columns: int, blocks: int) -> int:
    """The fewest that fill the GPU and finish as soon."""
    tiles = -(-pixels(x) // height)
    most = max(1, blocks * card.of(x.device).multiprocessors // columns)
    return -(-tiles // -(-tiles // most))


def _forward(layer: Layer, adds: bool) -> Tiling:
    """The best tile, or the next that fits, with as many of its stages as fit."""
    x, inputs, outputs, gpu = layer.x, layer.inputs, layer.outputs, card.of(layer.x.device)
    choices = [([64, 128, 256, 2], 3)]  # At two stages it fits every card.
    if outputs <= 64:
        choices.insert(0, ([128, 64, 256, 2], 4 if inputs >= 240 else 3))
    elif pixels(x) >= 64 * gpu.multiprocessors:
        choices.insert(0, ([128, 128, 256, 1], 2 if adds else 4))
        if outputs > 128:
            choices.insert(0, ([128, 256, 256, 1], 2))

    def room(tile: list[int], stages: int, swizzled: bool = False) -> int:
        (height, width, *_), padding = tile, 0 if swizzled else 8
        lines = stages * height * (1 + adds) + min(stages, ceil_div(inputs, _CHUNK)) * width
        elements = height * (width + padding) + lines * (_CHUNK + padding)
        return gpu.blocks(2 * elements + swizzled * _PATTERN_BYTES)

    for tile, most in choices:
        height, width, _, blocks = tile
        if stages := max([n for n in range(2, most + 1) if room(tile, n)], default=0):
            resident = min(blocks, room(tile, stages))
            partials = _partials(x, height, ceil_div(outputs, width), resident)
            if gpu.architecture == 90:  # Its tiles have no padding, and it gains from more stages.
                stages = max([stages, *[n for n in (3, 4) if room(tile, n, True) >= blocks]])
            return Tiling(tile, partials, stages)
    raise ValueError(f"No tile of the 1×1 kernel fits {gpu}.")


def _backward(layer: Layer) -> Tiling | None:
    inputs, outputs, pending = layer.inputs, layer.outputs, layer.pending
    long = -inputs % 256 <= 32
    if outputs <= 64:
        best = [32, 64, 256, 256] if long else [64, 64, 64, 256]
    elif outputs <= 128 and (pending or inputs <= 512):
        best = [32, 128, 256, 256] if long else [64, 128, 128, 256]
    elif outputs <= 256 and inputs <= 64:
        best = [64, 256, 64, 256]
    elif outputs <= 256 and (inputs <= 128 or (long and inputs <= 256)):
        best = [32, 256, 128, 256]
    elif outputs <= 512 and inputs <= (128 if pending else 64):
        best = [32, 512, 64, 256]
    else:
        return None
    # Each column of blocks reads the whole gradient.
    others = sorted(_SMALL_BACKWARD_TILES, key=lambda tile: -(-inputs // tile[2]))
    for tile in (best, *others):
        height, depth, width, _ = tile
        elements = (depth + 3 * height) * (width + 8) + 4 * height * (depth + 8)
        room = card.of(layer.x.device).blocks(2 * elements + 12 * (depth + width))
        if room and outputs <= depth:
            blocks = min(room, 2 if depth * width <= 8192 else 1)
            return Tiling(tile, _partials(layer.x, height, -(-inputs // width), blocks))
    return None


def _saves_bytes(layer: Layer, forward: Tiling | None, backward: Tiling | None) -> bool:
    """Counts the 16-bit values that each pixel moves, as if no cache held what is read again."""
    inputs, outputs, ours, theirs = layer.inputs, layer.outputs, 0.0, 0
    if forward:
        columns = -(-outputs // forward.tile[1])
        ours += columns * inputs + outputs
        theirs += inputs + 2 * outputs  # The product, and the moments.
        if backward and layer.finishes:
            ours += layer.adds * (columns + 1) * inputs
            # The pass that finishes the input, and that of its norm's backward sums.
            theirs += (4 + layer.adds) * inputs
    if backward:
        gated = layer.trains or layer.rectifies
        ours += -(-inputs // backward.tile[2]) * (1 + gated) * outputs + 2 * inputs
        # The partial sums of the weight's gradient are written and read in float32.
        ours += 4 * backward.partials * inputs * outputs / pixels(layer.x)
        # Two products, and the pass that gives the gradient behind the norm or ReLU.
        theirs += (2 + 3 * gated) * outputs + 2 * inputs
    return ours <= MOST_BYTES * theirs
