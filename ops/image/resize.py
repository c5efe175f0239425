"""Pillow's resize and crop of 8-bit pictures, for a batch of any sizes."""

import math

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from zoo.ops.image.crop_resize import Size, sides
from zoo.ops.runtime.backend import use_kernels
from zoo.ops.runtime.binding import Kernel

#: The filters that the kernel has, and how many pixels each reaches to either side.
SUPPORTS = {"bilinear": 1, "bicubic": 2}
_COLUMNS = 9
# Pillow filters across and then down. From 13.0 it takes tall pictures the other way round.
_TALL_DOWN_FIRST = int(Image.__version__.partition(".")[0]) >= 13

_kernel = Kernel("resize", "resize")


def resize_picture(
    picture: Image.Image, window: list[int], size: Size, interpolation: str, antialias: bool
) -> Image.Image:
    """`resize` for one picture, on the CPU. `window` is the last four columns of its row."""
    height, width, top, left = window
    if antialias:
        picture = picture.resize((width, height), Image.Resampling[interpolation.upper()])
    else:
        batch = torch.from_numpy(np.array(picture.convert("RGB"))).permute(2, 0, 1)[None]
        batch = F.interpolate(batch.float(), (height, width), mode=interpolation)
        picture = Image.fromarray(batch[0].permute(1, 2, 0).round().clamp(0, 255).byte().numpy())
    rows, columns = sides(size)
    return picture.crop((left, top, left + columns, top + rows))


def resize_reference(
    pixels: Tensor, windows: Tensor, size: Size, interpolation: str, antialias: bool
) -> Tensor:
    host = pixels.cpu().contiguous()
    out = np.empty((len(windows), *sides(size), 3), np.uint8)
    for i, (offset, height, width, step, channel_step, *window) in enumerate(windows.tolist()):
        values = host[offset:].as_strided((height, width, 3), (width * step, step, channel_step))
        picture = Image.fromarray(values.contiguous().numpy())
        out[i] = np.asarray(resize_picture(picture, window, size, interpolation, antialias))
    return torch.from_numpy(out).to(pixels.device)


def resize(
    pixels: Tensor,
    windows: Tensor,
    size: Size,
    shrink: float,
    interpolation: str = "bilinear",
    antialias: bool = True,
) -> Tensor:
    """A window of each picture's resized form, as uint8 (N, *size, 3).

    `pixels` is flat uint8. Each of the N rows of `windows` (int64) gives a picture's offset,
    height, width, pixel stride and channel stride, as for `crop_resize`, then the height and width
    to resize it to, then the window's top and left in that. What overhangs is black.

    With `antialias` these are Pillow's bits, for pictures less than 100 times as tall as wide.
    Without, they are within one level of `F.interpolate`'s, rounded.

    `shrink` is at least the largest ratio of a side to its resized length. The kernel can't raise
    without synchronising: a picture that shrinks more, or reaches outside `pixels`, gives black.
    """
    if pixels.dtype != torch.uint8 or pixels.dim() != 1:
        raise ValueError(f"pixels must be flat uint8, not {pixels.dtype} {tuple(pixels.shape)}.")
    if windows.dtype != torch.int64 or windows.shape[1:] != (_COLUMNS,):
        raise ValueError(f"windows must be int64 (N, 9), not {windows.dtype} {windows.shape}.")
    if interpolation not in SUPPORTS:
        raise ValueError(f"interpolation must be bilinear or bicubic, not {interpolation}.")
    if not 0 < shrink <= 1 << 24:
        raise ValueError(f"shrink must be positive, not {shrink}.")
    height, width = sides(size)
    if not use_kernels(pixels):
        return resize_reference(pixels, windows, size, interpolation, antialias)
    images = windows.shape[0]
    taps = 2 * math.ceil(SUPPORTS[interpolation] * (max(shrink, 1) if antialias else 1)) + 1
    out = pixels.new_empty(images, height, width, 3)
    _kernel(
        torch.float32,
        pixels=pixels,
        windows=windows,
        filters=pixels.new_empty(images, 2 + taps, height + width, dtype=torch.int32),
        out=out,
        bytes=pixels.shape[0],
        images=images,
        height=height,
        width=width,
        taps=taps,
        cubic=interpolation == "bicubic",
        antialias=antialias,
        tall_down_first=_TALL_DOWN_FIRST,
    )
    return out
