"""Image tensors as the kernels want them: channels_last, with channels in multiples of 8."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.runtime.backend import compute_dtype
from zoo.ops.runtime.binding import CHANNEL_MULTIPLE, multiprocessors

Pair = int | Sequence[int]

_BLOCK_CHANNELS = 128
_SHORTEST_SEGMENT = 192


def pair(value: Pair) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def ceil_div(size: int, part: int) -> int:
    return (size + part - 1) // part


def padded(channels: int) -> int:
    return (channels + CHANNEL_MULTIPLE - 1) // CHANNEL_MULTIPLE * CHANNEL_MULTIPLE


def pad_channels(x: Tensor) -> Tensor:
    missing = padded(x.shape[1]) - x.shape[1]
    return F.pad(x, (0, 0, 0, 0, 0, missing)) if missing else x


def as_operand(x: Tensor) -> Tensor:
    """As a dense convolution reads it: in autocast's dtype, padded, and in channels_last."""
    return pad_channels(x.to(compute_dtype(x))).contiguous(memory_format=torch.channels_last)


def trim_channels(x: Tensor, channels: int) -> Tensor:
    """Drop the padding, if `x` is `channels` wide and padded."""
    return x[:, :channels] if channels < x.shape[1] == padded(channels) else x


def pixels(x: Tensor) -> int:
    images, _, height, width = x.shape
    return images * height * width


def new_channels_last(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    # Inductor ignores `torch.empty`'s memory format, and then copies, or fails on a 1×1 image.
    _, channels, height, width = shape
    strides = (height * width * channels, 1, width * channels, channels)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def new_images(
    like: Tensor,
    channels: int | None = None,
    size: Sequence[int] | None = None,
    offer: Tensor | None = None,
) -> Tensor:
    """The memory of `offer` is taken if it has the shape and the dtype."""
    images, own_channels, *own_size = like.shape
    shape = (images, channels or own_channels, *(size or own_size))
    if offer is not None and (offer.shape, offer.dtype) == (shape, like.dtype):
        return offer.data  # To autograd it is no view, and nobody else's.
    return new_channels_last(shape, like.dtype, like.device)


def new_sums(like: Tensor, channels: int, span: int = 128, blocks: int = 2) -> Tensor:
    """A table for two partial sums a channel, from each block that shares the rows.

    Those blocks fill the GPU once, where a block takes `span` channels and `blocks` fit on each
    multiprocessor.
    """
    fitting = blocks * multiprocessors(like.device) // ((channels + span - 1) // span)
    partials = max(1, min(fitting, pixels(like) // 32))
    return like.new_empty((partials, 2, channels), dtype=torch.float64)


def segments_of(x: Tensor) -> dict[str, int]:
    """The sizes of `segments.cuh`. Images are cut up where there are too few to fill the GPU."""
    images, channels, height, width = x.shape
    blocks = images * ((channels + _BLOCK_CHANNELS - 1) // _BLOCK_CHANNELS)
    wanted = min(4 * multiprocessors(x.device) // blocks, height * width // _SHORTEST_SEGMENT)
    return {"images": images, "pixels": height * width, "segments": max(wanted, 1)}


def is_planar(x: Tensor) -> bool:
    return x.is_contiguous() and not x.is_contiguous(memory_format=torch.channels_last)


def restore(y: Tensor, x: Tensor, channels: int | None = None) -> Tensor:
    """A kernel's output without its padding, and in NCHW if the caller's `x` was."""
    layout = torch.contiguous_format if is_planar(x) else torch.channels_last
    return trim_channels(y, channels or x.shape[1]).contiguous(memory_format=layout)


def require_images(x: Tensor, name: str = "x") -> None:
    if x.dim() != 4:
        raise ValueError(f"{name} must have the shape (N, C, H, W), not {tuple(x.shape)}.")
    if not x.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, not {x.dtype}.")


def require_like(x: Tensor, shape: Sequence[int], **others: Tensor | None) -> None:
    """Each of `others` has `shape`, and is on the device of `x`."""
    for name, other in others.items():
        if other is not None and other.shape != tuple(shape):
            raise ValueError(
                f"{name} must have the shape {tuple(shape)}, not {tuple(other.shape)}."
            )
        if other is not None and other.device != x.device:
            raise ValueError(f"{name} is on {other.device}, but the input is on {x.device}.")


def wants_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any([t is not None and t.requires_grad for t in tensors])
