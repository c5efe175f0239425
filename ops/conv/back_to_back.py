"""The 1×1 that ends a residual block and the one that opens the next, in one pass.

It is for narrow layers with fixed norms, which wait for memory. The block's result is written and
not read again, and a projection shortcut is never stored. It has no backward pass of its own.
"""

import torch
from torch import Tensor

from zoo.ops.conv import packing, tiles
from zoo.ops.conv.convolution import Folded
from zoo.ops.conv.patches import Patches
from zoo.ops.conv.prepacking import Packed
from zoo.ops.image.layout import new_images, pixels, require_like
from zoo.ops.image.norm import fixed_coefficients
from zoo.ops.image.norm_act import settle
from zoo.ops.image.pending import Norm
from zoo.ops.runtime import card
from zoo.ops.runtime.backend import compute_dtype
from zoo.ops.runtime.binding import Kernel

_kernel = Kernel("back_to_back", "back_to_back")

FAMILY = "back to back"
#: For each multiprocessor, which first loads all the weights.
FEWEST_PIXELS = 380
# As in back_to_back.cu.
_CHUNK, _ENDS = 32, ((64, 64), (64, 128), (128, 64))


def fits(inputs: list[int], width: int, outputs: int) -> bool:
    """Whether there is a kernel from these inputs, through `width` channels, to the outputs."""
    whole = not any([each % _CHUNK for each in inputs]) and width % (2 * _CHUNK) == 0
    return whole and (sum(inputs), outputs) in _ENDS


def takes(x: Tensor, inputs: list[int], width: int, outputs: int) -> bool:
    if not (fits(inputs, width, outputs) and tiles.available(x, FAMILY)):
        return False
    gpu, elements = card.of(x.device), width * (sum(inputs) + outputs + 1) + outputs
    return gpu.blocks(2 * elements) > 0


def pays(x: Tensor) -> bool:
    return pixels(x) >= FEWEST_PIXELS * card.of(x.device).multiprocessors


def _input(layer: Folded) -> Tensor:
    layer.filters.require_input(layer.source.x)
    return settle(layer.source).to(compute_dtype(layer.source.x))


def _packed(like: Tensor, filters: packing.Filters, affines: list[Tensor]) -> Packed:
    for affine in affines:
        filters.require_norm(affine.shape[1])
    return packing.pack(filters.weights, filters.layout(filters.inputs, Patches()), like, affines)


@torch.no_grad()
def convolve(
    main: Folded,
    shortcut: Folded | Tensor,
    filters: packing.Filters,
    norm: Norm,
    in_place: bool = False,
) -> tuple[Tensor, Tensor]:
    """`y = relu(main + shortcut)` and `relu(norm(conv(y)))`, where every convolution is a 1×1.

    `in_place` writes y over a shortcut that is a tensor.
    """
    x, outputs = _input(main), main.filters.outputs
    y = shortcut if in_place and isinstance(shortcut, Tensor) else new_images(x, outputs)
    z = new_images(x, filters.outputs)
    filters.require_input(y)
    affines = [fixed_coefficients(x, main.norm)]
    if isinstance(shortcut, Folded):
        affines.append(fixed_coefficients(x, shortcut.norm))
        other, weight = _input(shortcut), _packed(x, shortcut.filters, affines[1:]).weight
        require_like(x, (len(x), other.shape[1], *x.shape[2:]), residual=other)
        fields = {"other": other, "other_weight": weight}
    else:
        require_like(x, (len(x), outputs, *x.shape[2:]), residual=shortcut)
        fields = {"addend": shortcut}
    first, second = (
        _packed(x, main.filters, affines),
        _packed(x, filters, [fixed_coefficients(x, norm)]),
    )
    _kernel(
        x.dtype,
        x=x,
        y=y,
        z=z,
        weight=first.weight,
        bias=first.bias,
        next_weight=second.weight,
        next_bias=second.bias,
        rows=pixels(x),
        **fields,
    )
    return y, z
