"""Small calls of the convolutions that only inference has."""

import torch
from torch import Tensor

from zoo.ops.checks.harness import Case
from zoo.ops.checks.images import NONE, RELU, Shape, maps, normed, pending
from zoo.ops.conv import back_to_back, low_latency
from zoo.ops.conv.convolution import Folded, convolve, convolve_relu
from zoo.ops.conv.depthwise import depthwise
from zoo.ops.conv.low_latency import Depthwise
from zoo.ops.conv.packing import Filters
from zoo.ops.image.activation import Activation
from zoo.ops.image.layout import trim_channels
from zoo.ops.image.norm_act import settle
from zoo.ops.image.pending import Norm


def _layer(
    x: Tensor,
    filters: Filters,
    norm: Norm,
    activation: Activation,
    addend: Tensor | None = None,
    before: Depthwise | None = None,
) -> Tensor:
    """In the low-latency kernel, or by the ops that it stands for where it does not run."""
    if tile := low_latency.tile_for(x, x.shape, filters, before):
        y = low_latency.convolve(before or pending(x), filters, tile, (norm,), activation, addend)
    else:
        source = pending(x)._replace(x=depthwise(pending(x), *before[1:]) if before else x)
        y = settle(
            convolve(source, filters, (norm,))._replace(activation=activation, addend=addend)
        )
    return trim_channels(y, norm.width)


def dense_case(size: int, inputs: int, outputs: int, stride: int, activation: Activation) -> Case:
    """With a shortcut. The weight is in channels_last."""

    def body(x: Tensor, addend: Tensor, weight: Tensor, norm: Norm) -> Tensor:
        with torch.no_grad():
            weight = weight.contiguous(memory_format=torch.channels_last)
            filters = Filters((weight,), (stride, stride), (size // 2, size // 2))
            return _layer(x, filters, norm, activation, addend)

    name = f"low_latency {size}x{size} from {inputs} to {outputs} stride {stride} {activation.name}"
    shapes: list[Shape] = [(2, inputs, 5, 7), (2, outputs, 4 // stride + 1, 6 // stride + 1)]
    return normed(name, body, shapes, (outputs,), "frozen", [(outputs, inputs, size, size)])


def depthwise_case(inputs: int, outputs: int, stride: int) -> Case:
    def body(x: Tensor, taps: Tensor, weight: Tensor, first: Norm, second: Norm) -> Tensor:
        with torch.no_grad():
            before = Depthwise(x, taps, stride, first, Activation.RELU6)
            return _layer(x, Filters((weight,)), second, NONE, before=before)

    name = f"low_latency depthwise from {inputs} to {outputs} stride {stride}"
    weights = [(inputs, 1, 3, 3), (outputs, inputs, 1, 1)]
    return normed(name, body, [(2, inputs, 5, 7)], (inputs, outputs), "frozen", weights)


def back_to_back_case(inputs: list[int], outputs: int, width: int = 128) -> Case:
    """A second input is that of a projection. Without it, the shortcut is `width` wide."""

    def body(x: Tensor, other: Tensor, *rest: Tensor | Norm) -> list[Tensor]:
        filters = [Filters((each,)) for each in rest if isinstance(each, Tensor)]
        norms = [each for each in rest if isinstance(each, Norm)]
        main, projects = Folded(pending(x), filters[0], norms[0]), len(inputs) > 1
        projection = Folded(pending(other), filters[1], norms[1]) if projects else None
        with torch.no_grad():
            if back_to_back.takes(x, inputs, width, outputs):
                shortcut, after = projection or other.clone(), (filters[-1], norms[-1])
                # The second call would show a first one that had written over the shortcut.
                apart = back_to_back.convolve(main, shortcut, *after)
                return [*apart, *back_to_back.convolve(main, shortcut, *after, in_place=True)]
            y = convolve_relu(main, shortcut=None if projects else other, projection=projection)
            return [y.x, convolve_relu(Folded(y, filters[-1], norms[-1])).x] * 2

    weights = [*[(width, each, 1, 1) for each in inputs], (outputs, width, 1, 1)]
    shapes, widths = maps(*[*inputs, width][:2], size=(3, 5)), tuple([w[0] for w in weights])
    name = f"back_to_back from {sum(inputs)} to {outputs}"
    return normed(name, body, shapes, widths, "frozen", weights)


CASES = [
    dense_case(3, 40, 20, 2, Activation.SILU),
    dense_case(1, 20, 72, 1, RELU),
    depthwise_case(44, 24, 2),
    back_to_back_case([96, 32], 64),
    back_to_back_case([64], 64),
    back_to_back_case([32, 32], 128, width=64),
]
