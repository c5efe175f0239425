"""Average pooling, with a deterministic backward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.image.layout import Pair, new_images, pad_channels, pair, require_images, restore
from zoo.ops.image.window import Window, make_window
from zoo.ops.runtime.autograd import first_order
from zoo.ops.runtime.backend import use_kernels
from zoo.ops.runtime.binding import Kernel

_kernel = Kernel("avg_pool", "avg_pool")
_ADAPTIVE = Window((0, 0), (0, 0), (0, 0), False)


def avg_pool2d(
    x: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """`F.avg_pool2d` of an (N, C, H, W) tensor in float32, float16 or bfloat16."""
    require_images(x)
    window = make_window(kernel_size, stride, padding, ceil_mode)
    return restore(pool(x, window, count_include_pad), x)


def adaptive_avg_pool2d(x: Tensor, output_size: Pair) -> Tensor:
    """`F.adaptive_avg_pool2d` of an (N, C, H, W) tensor in float32, float16 or bfloat16."""
    require_images(x)
    size = list(pair(output_size))
    if not use_kernels(x) or x.numel() == 0 or min(size) < 1:
        return F.adaptive_avg_pool2d(x, (size[0], size[1]))
    return restore(_AvgPool.apply(pad_channels(x), _ADAPTIVE, size, False), x)


def pool(x: Tensor, window: Window, count_padding: bool) -> Tensor:
    """The kernels pad the result to a multiple of 8 channels."""
    if not use_kernels(x) or x.numel() == 0:
        return F.avg_pool2d(x, *window, count_padding)
    return _AvgPool.apply(pad_channels(x), window, window.output_size(x), count_padding)


class _AvgPool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, window: Window, size: list[int], count_padding: bool
    ) -> Tensor:
        ctx.geometry = {**window.fields(x, size), "count_padding": count_padding}
        y = new_images(x, size=size)
        _kernel(x.dtype, source=x, target=y, **ctx.geometry)
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx = new_images(dy, size=ctx.geometry["input_size"])
        _kernel(dy.dtype, source=dy, target=dx, backward=True, **ctx.geometry)
        return dx, None, None, None
