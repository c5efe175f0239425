"""Antialiased crop, resize, flip and normalisation of pictures of any size, in one pass."""

from collections import defaultdict

import torch
from torch import Tensor
from torch.nn import functional as F

from zoo.ops.runtime.backend import use_kernels
from zoo.ops.runtime.binding import Kernel

_COLUMNS = 10
# The reference resizes boxes of one shape together, up to about the size of a CPU's cache.
_GROUP_PIXELS = 1 << 17

_kernel = Kernel("crop_resize", "crop_resize")

#: A height and a width, or the side of a square.
Size = int | tuple[int, int]


def sides(size: Size) -> tuple[int, int]:
    height, width = (size, size) if isinstance(size, int) else size
    if not (0 < height <= 1 << 15 and 0 < width <= 1 << 15):
        raise ValueError(f"size must be from 1 to 32768, not {size}.")
    return height, width


def crop_resize_reference(
    pixels: Tensor,
    crops: Tensor,
    scale: Tensor,
    bias: Tensor,
    size: Size,
    bgr: bool = False,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    height, width = sides(size)
    pixels, table = pixels.contiguous(), crops.tolist()
    alike: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for i, (*_, rows, columns, flip) in enumerate(table):
        alike[rows, columns, flip].append(i)
    out = pixels.new_empty(len(table), height, width, 3, dtype=dtype)
    # Tiled along a row, since broadcasting over three channels does not vectorise.
    scale, bias = scale.expand(width, 3).contiguous(), bias.expand(width, 3).contiguous()
    for (rows, columns, flip), members in alike.items():
        step = max(_GROUP_PIXELS // max(rows * columns, height * width), 1)
        for group in (members[i : i + step] for i in range(0, len(members), step)):
            boxes = torch.stack([_cut(pixels, *table[i][:-1]) for i in group]).permute(0, 3, 1, 2)
            axes = [3] * bool(flip & 1) + [2] * bool(flip & 2) + [1] * bgr
            boxes = boxes.flip(axes).to(scale.dtype).contiguous()
            boxes = F.interpolate(boxes, (height, width), mode="bilinear", antialias=True)
            out[group] = torch.addcmul(bias, boxes.permute(0, 2, 3, 1), scale).to(dtype)
    return out.permute(0, 3, 1, 2)


def _cut(pixels: Tensor, *crop: int) -> Tensor:
    offset, height, width, pixel_stride, channel_stride, top, left, rows, columns = crop
    strides = (width * pixel_stride, pixel_stride, channel_stride)
    picture = pixels[offset:].as_strided((height, width, 3), strides)
    return F.pad(picture, (0, 0, -left, left + columns - width, -top, top + rows - height))


def crop_resize(
    pixels: Tensor,
    crops: Tensor,
    scale: Tensor,
    bias: Tensor,
    size: Size,
    bgr: bool = False,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """`resize(flip(picture[box]), size) * scale + bias`, as (N, 3, *size) channels_last.

    `pixels` is flat uint8, and holds pictures of any sizes. Each of the N rows of `crops` (int64)
    gives a picture's offset, height, width, pixel stride and channel stride, then a box's top,
    left, height and width, then its flips: 1 swaps left and right, 2 top and bottom, and 3 both.
    The strides are (3, 1) for interleaved RGB, (1, height·width) for planes and (1, 0) for grey.
    A box may overhang its picture, and is black there. The resize is torch's antialiased bilinear.

    `scale` and `bias` are fp32, of shape (3,), and apply after `bgr` has reversed the channels.
    There is no gradient. A picture that reaches outside `pixels` raises in the reference; the
    kernel, which can't without synchronising, reads none of it and gives NaN.
    """
    if pixels.dtype != torch.uint8 or pixels.dim() != 1:
        raise ValueError(f"pixels must be flat uint8, not {pixels.dtype} {tuple(pixels.shape)}.")
    if crops.dtype != torch.int64 or crops.dim() != 2 or crops.shape[1] != _COLUMNS:
        raise ValueError(f"crops must be int64 (N, 10), not {crops.dtype} {tuple(crops.shape)}.")
    if scale.shape != (3,) or bias.shape != (3,) or scale.requires_grad or bias.requires_grad:
        raise ValueError("scale and bias must have shape (3,), and can't have a gradient.")
    height, width = sides(size)
    if not use_kernels(scale):
        return crop_resize_reference(pixels, crops, scale, bias, size, bgr, dtype)
    out = pixels.new_empty(crops.shape[0], height, width, 3, dtype=dtype)
    _kernel(
        dtype,
        pixels=pixels,
        crops=crops,
        scale=scale,
        bias=bias,
        out=out,
        bytes=pixels.shape[0],
        images=crops.shape[0],
        height=height,
        width=width,
        bgr=bgr,
    )
    return out.permute(0, 3, 1, 2)
