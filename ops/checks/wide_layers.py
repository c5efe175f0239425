"""Chains of convolutions that take the wide kernel, as those of a large batch would."""

from unittest.mock import patch

from torch import Tensor

from zoo.ops.checks.harness import Case
from zoo.ops.checks.images import RELU, Shape, normed
from zoo.ops.conv import wide
from zoo.ops.conv.convolution import Folded, convolve, convolve_relu
from zoo.ops.conv.packing import Filters
from zoo.ops.image.layout import trim_channels
from zoo.ops.image.norm_act import settle
from zoo.ops.image.pending import Norm, Pending


def _layer(
    x: Pending, weight: Tensor, norm: Norm, shortcut: Tensor | None = None, stride: int = 1
) -> Pending:
    filters = Filters((weight,), (stride, stride), (weight.shape[2] // 2,) * 2)
    if norm.training:
        return convolve(x, filters, (norm,))._replace(activation=RELU, addend=shortcut)
    return convolve_relu(Folded(x, filters, norm), shortcut=shortcut, leaves_mask=True)


def bottleneck_case(narrow: int, broad: int, size: Shape, mode: str) -> Case:
    """The end of a ResNet's block, and the start of the next, which shares the residual sum."""

    @patch.object(wide, "FEWEST_TILES", 0)
    def body(x: Tensor, shortcut: Tensor, w1: Tensor, w2: Tensor, *norms: Norm) -> list[Tensor]:
        y = Pending(x, narrow, norms[:1], RELU)
        y = _layer(_layer(y, w1, norms[1], shortcut)._replace(shared=True), w2, norms[2])
        assert y.source is not None
        return [trim_channels(settle(y), narrow).clone(), trim_channels(y.source, broad).clone()]

    shapes = [(2, narrow, *size), (2, broad, *size)]
    weights = [(broad, narrow, 1, 1), (narrow, broad, 1, 1)]
    return normed("convolve wide bottleneck", body, shapes, (narrow, broad, narrow), mode, weights)


def strided_case(inputs: int, outputs: int, size: Shape) -> Case:
    @patch.object(wide, "FEWEST_TILES", 0)
    def body(x: Tensor, weight: Tensor, first: Norm, second: Norm) -> Tensor:
        y = _layer(Pending(x, inputs, (first,), RELU), weight, second, stride=2)
        return trim_channels(settle(y), outputs)

    name, weights = (
        f"convolve wide 3×3 at stride 2 from {inputs} to {outputs}",
        [(outputs, inputs, 3, 3)],
    )
    return normed(name, body, [(2, inputs, *size)], (inputs, outputs), "train", weights)


CASES = [
    bottleneck_case(132, 268, (3, 5), "train"),
    bottleneck_case(132, 268, (3, 5), "frozen"),
    strided_case(40, 92, (5, 6)),
]
