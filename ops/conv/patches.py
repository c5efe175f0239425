"""A convolution of an image, recast as one of patches.

With three channels, cuDNN fills a small part of each matrix instruction. A patch puts a few rows
and columns of the image into the channels of one pixel, and the stride goes away. Where it fits,
a patch is wide enough to give several neighbouring outputs at once. In channels_last those lie side
by side in any case, so the result needs no rearranging.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from zoo.ops.image.layout import new_channels_last
from zoo.ops.runtime.binding import Kernel

_kernel = Kernel("patches", "cut_patches")

# cuDNN's kernels take channels in runs of this many.
_DEEPEST = 64


class Patches(NamedTuple):
    """Patches of `size` pixels, each of which gives `copies` outputs that lie `stride` apart."""

    size: tuple[int, int] = (1, 1)
    copies: int = 1
    stride: int = 1

    def taps(self, filter_size: list[int]) -> list[int]:
        """The size of the filter over patches."""
        return [
            (taps + side - 1) // side for taps, side in zip(filter_size, self.size, strict=True)
        ]


def _output_size(x: Tensor, size: list[int], stride: int, padding: Sequence[int]) -> list[int]:
    sides = zip(x.shape[2:], size, padding, strict=True)
    return [(side + 2 * margin - taps) // stride + 1 for side, taps, margin in sides]


def choose(x: Tensor, filter_size: list[int], stride: int, padding: Sequence[int]) -> Patches:
    output_size = _output_size(x, filter_size, stride, padding)
    if min(output_size) < 1:
        raise ValueError(f"A {filter_size} filter does not fit in a {tuple(x.shape[2:])} image.")
    for copies in (4, 2):
        width = filter_size[1] + (copies - 1) * stride
        for height in (filter_size[0], stride):
            if output_size[1] % copies == 0 and x.shape[1] * height * width <= _DEEPEST:
                return Patches((height, width), copies, stride)
    return Patches((stride, stride), 1, stride)


def cut(
    x: Tensor, dtype: torch.dtype, patches: Patches, filter_size: list[int], padding: list[int]
) -> Tensor:
    """The patches of `x` for such a convolution. They carry no gradient."""
    stride = patches.stride
    height, width = _output_size(x, filter_size, stride, padding)
    down, across = patches.taps(filter_size)
    size = [height + down - 1, width // patches.copies + across - 1]
    depth = (x.shape[1] * patches.size[0] * patches.size[1] + 15) // 16 * 16
    y = new_channels_last((len(x), depth, *size), dtype, x.device)
    _kernel(
        dtype,
        x=x.detach() if x.dtype == torch.float32 else x.detach().to(dtype),
        y=y,
        images=len(x),
        input_size=list(x.shape[2:]),
        output_size=size,
        patch=list(patches.size),
        stride=[stride, stride * patches.copies],
        padding=padding,
        channels=x.shape[1],
    )
    return y


def with_channels(x: Tensor, channels: int) -> Tensor:
    """The same channels_last memory, with each line regrouped into pixels of `channels`."""
    if x.shape[1] == channels:
        return x
    return x.permute(0, 2, 3, 1).reshape(len(x), x.shape[2], -1, channels).permute(0, 3, 1, 2)
