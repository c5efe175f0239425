"""The norms whose coefficients belong to one image, and their small steps between the passes."""

from enum import Enum, auto
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.image.layout import segments_of
from zoo.ops.runtime.binding import Kernel

_moments = Kernel("image_norm", "image_moments")
_coefficients = Kernel("group_statistics", "group_coefficients")
_dx_terms = Kernel("group_statistics", "group_dx_terms")


class Statistic(Enum):
    """What an `ImageNorm` takes from each image."""

    NONE = auto()  # A layer scale: `weight·x + bias`.
    MOMENTS = auto()  # GroupNorm. With a group for each channel, it is InstanceNorm.
    RESPONSE = auto()  # ConvNeXt v2's `x + weight·x·n + bias`, where n is each channel's L2 norm
    # over the mean of those norms plus `eps`.


class ImageNorm(NamedTuple):
    """A norm of `x + lift`, over `width` channels. Its tensors have one value a channel."""

    width: int
    statistic: Statistic
    weight: Tensor | None = None
    bias: Tensor | None = None
    lift: Tensor | None = None
    groups: int = 1
    eps: float = 1e-5
    #: Whether a GELU comes between the lift and a response norm.
    gelu: bool = False

    def reference(self, x: Tensor) -> Tensor:
        weight, bias, lift = [
            x.new_full((self.width,), missing) if given is None else given.to(x.dtype)
            for given, missing in ((self.weight, 1), (self.bias, 0), (self.lift, 0))
        ]
        x = x + lift.view(-1, 1, 1)
        x = F.gelu(x) if self.gelu else x
        if self.statistic is Statistic.MOMENTS:
            return torch.group_norm(x, self.groups, weight, bias, self.eps)
        if self.statistic is Statistic.NONE:
            return x * weight.view(-1, 1, 1) + bias.view(-1, 1, 1)
        lengths = torch.linalg.vector_norm(x, dim=(2, 3), keepdim=True)
        shares = lengths / (lengths.mean(1, keepdim=True) + self.eps)
        return x + x * shares * weight.view(-1, 1, 1) + bias.view(-1, 1, 1)


def new_image_sums(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty((segments_of(x)["segments"], 2, *x.shape[:2]), dtype=dtype)


def _sizes(x: Tensor, norm: ImageNorm) -> dict[str, int]:
    # Without statistics the groups only share out the work, and 32 channels suit a warp.
    free = norm.width // 32 if norm.width % 32 == 0 else 1
    groups = free if norm.statistic is Statistic.NONE else norm.groups
    return {**segments_of(x), "channels": x.shape[1], "width": norm.width, "groups": groups}


def gelu_bias(x: Tensor, norm: ImageNorm) -> Tensor | None:
    """The kernels' field of that name."""
    if not norm.gelu:
        return None
    lift = _padded(norm.lift, x, 0)
    return lift if isinstance(lift, Tensor) else x.new_zeros(x.shape[1], dtype=torch.float32)


def coefficients(x: Tensor, norm: ImageNorm, before: Tensor | None) -> Tensor:
    """The (5, N, C) scale, shift and mean of each image, and two planes for `dx_terms_from`.

    `before` is the norm's `gelu_bias`.
    """
    sums = None
    if norm.statistic is not Statistic.NONE:
        sums = new_image_sums(x, torch.float64)
        _moments(x.dtype, x=x, gelu_bias=before, sums=sums, **segments_of(x))
    if sums is not None and norm.statistic is Statistic.RESPONSE:
        lengths = sums[:, 1].sum(0).sqrt().float()
        divisor = lengths.sum(1, keepdim=True) / norm.width + norm.eps
        shares, zeros = lengths / divisor, torch.zeros_like(lengths)
        scale, shift = 1 + _padded(norm.weight, x, 1) * shares, zeros + _padded(norm.bias, x, 0)
        return torch.stack([scale, shift, zeros, shares, lengths * divisor])
    affine = x.new_empty((5, *x.shape[:2]), dtype=torch.float32)
    tensors = {"sums": sums, "weight": norm.weight, "bias": norm.bias, "lift": norm.lift}
    _coefficients(torch.float32, affine=affine, eps=norm.eps, **tensors, **_sizes(x, norm))
    return affine


def dx_terms_from(
    sums: Tensor, affine: Tensor, x: Tensor, norm: ImageNorm
) -> tuple[Tensor | None, Tensor]:
    """The (2, N, C) slope and offset of dx, and the (3, C) gradients of weight, bias and lift."""
    if norm.statistic is Statistic.RESPONSE:
        dshift, dscale = sums.sum(0).unbind()
        shares, divisor = affine[3], affine[4]
        dshares = dscale * _padded(norm.weight, x, 1)
        centred = dshares - (dshares * shares).sum(1, keepdim=True) / norm.width
        slope, zeros = torch.where(divisor == 0, 0, centred / divisor), torch.zeros_like(shares)
        return torch.stack([slope, zeros]), torch.stack([dscale * shares, dshift, zeros]).sum(1)
    gradients = affine.new_empty((3, *x.shape[:2]))
    fixed = norm.statistic is Statistic.NONE
    dx_terms = None if fixed else affine.new_empty((2, *x.shape[:2]))
    tables = {"sums": sums, "affine": affine, "dx_terms": dx_terms, "gradients": gradients}
    _dx_terms(torch.float32, **tables, **_sizes(x, norm))
    return dx_terms, gradients.sum(1)


def _padded(parameter: Tensor | None, x: Tensor, missing: float) -> Tensor | float:
    if parameter is None:
        return missing
    extra = x.shape[1] - parameter.shape[0]
    return F.pad(parameter.float(), (0, extra)) if extra else parameter.float()
