"""The value that passes from one op to the next, with work left for its reader's kernel."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.image.activation import Activation
from zoo.ops.image.layout import pad_channels, padded, trim_channels


class Norm(NamedTuple):
    """Batch norm over `width` channels, with `nn.BatchNorm2d`'s meanings.

    With no running statistics and `training` off, it is the plain map `weight·x + bias`.
    """

    width: int
    weight: Tensor | None = None
    bias: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    batch_count: Tensor | None = None
    training: bool = False
    momentum: float | None = 0.1
    eps: float = 1e-5

    @property
    def only_shifts(self) -> bool:
        return not self.training and self.running_mean is None and self.weight is None

    def reference(self, x: Tensor) -> Tensor:
        if not self.training and self.running_mean is None:
            x = x.to(torch.promote_types(x.dtype, torch.float32))
            x = x if self.weight is None else x * self.weight.view(-1, 1, 1)
            return x if self.bias is None else x + self.bias.view(-1, 1, 1)
        momentum = self.momentum or 0.0
        if self.training and self.batch_count is not None:
            self.batch_count.add_(1)
            momentum = 1 / float(self.batch_count) if self.momentum is None else momentum
        statistics = (self.running_mean, self.running_var)
        return F.batch_norm(
            x, *statistics, self.weight, self.bias, self.training, momentum, self.eps
        )


class Derivative(NamedTuple):
    """Of the activation that gave a value. The value's one reader may multiply its gradient by it.

    It then gives the stand-in `sums`, as its gradient, the product's sum over each channel.
    """

    values: Tensor
    sums: Tensor


class Pending(NamedTuple):
    """`activation(norms(x))`, not yet computed. The norms lie side by side.

    The first `width` channels of `x` count. Any further ones are zeros that pad it to a multiple of
    8. `sums` are its (partials, 2, C) float64 partial sums of x and x², if its producer took them.

    `dx_terms` is a stand-in that the producer's backward pass listens on. A reader may give it the
    table of `dx_terms_from` as its gradient. It then gives `x` the gradient of the norms' outputs,
    and the producer finishes that while loading it.

    `pixels` is the count behind `sums`, if `x` has been pooled since. `dx_terms` must be used.
    """

    x: Tensor
    width: int
    norms: tuple[Norm, ...] = ()
    activation: Activation = Activation.NONE
    sums: Tensor | None = None
    dx_terms: Tensor | None = None
    pixels: int | None = None
    #: A shortcut that is added before the activation. Only a convolution and `settle` take one.
    addend: Tensor | None = None
    #: If norms come before that sum, the shortcut with them. Its `x` is `addend`.
    normed_addend: "Pending | None" = None
    #: Whether `x` is a ReLU's result whose producer leaves it to the reader to mask the gradient.
    unmasked: bool = False
    #: Whether other ops of ours read the value after this convolution. They must read the `source`
    #: of its result. It then adds its gradient to theirs in place, which saves two passes.
    shared: bool = False
    source: Tensor | None = None
    derivative: Derivative | None = None

    @property
    def settled(self) -> bool:
        """Whether `x` is the value itself."""
        bare = len(self.norms) == 0 and self.activation is Activation.NONE
        return bare and self.addend is None and not self.unmasked

    def reference(self) -> Tensor:
        x = trim_channels(self.x, self.width)
        if len(self.norms) > 1:
            parts = x.split([norm.width for norm in self.norms], 1)
            x = torch.cat([n.reference(p) for n, p in zip(self.norms, parts, strict=True)], 1)
        elif self.norms:
            x = self.norms[0].reference(x)
        if self.normed_addend is not None:
            x = x + self.normed_addend.reference()
        elif self.addend is not None:
            x = x + trim_channels(self.addend, self.width)
        return self.activation.reference(x)

    def for_kernels(self) -> "Pending":
        channels = self.x.shape[1]
        if channels == padded(self.width):
            return self
        if channels != self.width:
            raise ValueError(f"Expected {self.width} channels, but got {channels}.")
        x = pad_channels(self.x)
        wider = Pending(x, self.width, self.norms, self.activation)
        return wider._replace(addend=self.addend, normed_addend=self.normed_addend)
