"""One kernel casts convolutions' weights, and lays them out as a single dense weight.

- Several convolutions of one input stand one above the other.
- A grouped weight becomes block-diagonal, and a channel shuffle before it permutes its columns.
- Channel counts are padded with zeros to a multiple of 8.
- A convolution of an image becomes one of its patches.
- A fixed norm's scale is folded in, so that cuDNN can add its shift and apply the ReLU.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zoo.ops.conv.patches import Patches
from zoo.ops.conv.prepacking import Packed, Stack, prepacked
from zoo.ops.image.layout import new_channels_last, padded
from zoo.ops.runtime.binding import DTYPES, Kernel

_pack = Kernel("pack_weights", "pack_weights")

Layout = dict[str, Any]


class Filters(NamedTuple):
    """Up to four convolutions that read the same input, after a shuffle in `shuffle` groups."""

    weights: tuple[Tensor, ...]
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    groups: int = 1
    shuffle: int = 1

    @property
    def inputs(self) -> int:
        return self.weights[0].shape[1] * self.groups

    @property
    def outputs(self) -> int:
        return sum([weight.shape[0] for weight in self.weights])

    @property
    def pointwise(self) -> bool:
        return max(*self.weights[0].shape[2:], *self.stride) == 1 and max(self.padding) == 0

    def require_input(self, x: Tensor) -> None:
        inputs = self.inputs
        if x.dim() != 4 or x.shape[1] not in (inputs, padded(inputs)):
            raise ValueError(f"Expected (N, {inputs}, H, W), but got {tuple(x.shape)}.")
        if any([weight.dtype not in DTYPES for weight in self.weights]):
            raise TypeError(f"The input is {x.dtype}, but the weight is {self.weights[0].dtype}.")

    def require_norm(self, width: int, *, is_padded: bool = False) -> None:
        if width != (padded(self.outputs) if is_padded else self.outputs):
            raise ValueError(f"The norm does not have the convolution's {self.outputs} channels.")

    def layout(self, depth: int, cuts: Patches) -> Layout:
        """Of the dense weight, for an input of `depth` channels that was cut into these patches."""
        size = list(self.weights[0].shape[2:])
        return {
            "filters": [weight.shape[0] for weight in self.weights],
            "size": size,
            "packed_shape": [cuts.copies * padded(self.outputs), depth, *cuts.taps(size)],
            "inputs": self.inputs,
            "groups": self.groups,
            "shuffle": self.shuffle,
            "patch": list(cuts.size),
            "copies": cuts.copies,
            "stride": cuts.stride,
        }


def pack(
    weights: Sequence[Tensor], layout: Layout, like: Tensor, affines: Sequence[Tensor] = ()
) -> Packed:
    """The dense weight, scaled by the first of some norms' `affines`, and their summed shifts."""
    if layout["patch"] == [1, 1] and not torch.compiler.is_compiling():
        ready = prepacked(Stack(weights, layout["groups"], layout["shuffle"]), like.dtype, affines)
        if ready is not None and list(ready.weight.shape) == layout["packed_shape"]:
            return ready
    affine = bias = None
    if affines:
        affine, bias = affines[0], like.new_empty(layout["packed_shape"][0])
        for other in affines[1:]:
            affine = torch.stack([affine[0], affine[1] + other[1]])
    packed = new_channels_last(layout["packed_shape"], like.dtype, like.device)
    _pack(
        like.dtype,
        weights=list(weights),
        packed=packed.permute(0, 2, 3, 1),
        bias=bias,
        affine=affine,
        **layout,
    )
    return Packed(packed, bias)


def unpack(
    gradient: Tensor,
    parts: list[Tensor],
    layout: Layout,
    dtype: torch.dtype,
    affine: Tensor | None = None,
) -> None:
    """Fill the weights' gradients from the dense weight's, or from its (P, N, K) partial sums."""
    partials = gradient.shape[0] if gradient.dim() == 3 else 0
    _pack(
        dtype,
        packed_gradient=gradient,
        weight_gradients=parts,
        partials=partials,
        affine=affine,
        **layout,
    )
