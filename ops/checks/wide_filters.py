"""Small calls of the depthwise convolutions that reach far: 7×7, and dilated 3×3."""

from functools import partial

from torch import Tensor

from zoo.ops.checks.harness import Case
from zoo.ops.checks.images import maps, normal, normed, pending
from zoo.ops.conv.depthwise import depthwise, depthwise_pending
from zoo.ops.conv.depthwise_7x7 import depthwise_7x7
from zoo.ops.image.activation import Activation
from zoo.ops.image.layout import trim_channels
from zoo.ops.image.norm_act import settle
from zoo.ops.image.pending import Norm, Pending


def _seven(x: Tensor, weight: Tensor, *norms: Norm, shared: bool = False) -> list[Tensor]:
    width = x.shape[1]
    y = depthwise_7x7(Pending(x, width, shared=shared), weight, norms[0].bias if norms else None)
    return [trim_channels(each, width) for each in (y.x, y.source) if each is not None]


def _dilated(x: Tensor, weight: Tensor, *norms: Norm, dilation: int, kind: Activation) -> Tensor:
    source = pending(x, *norms[:-1], activation=kind)
    return trim_channels(depthwise(source, weight, 1, norms[-1], kind, dilation), len(weight))


def _dilated_twice(x: Tensor, weight: Tensor, first: Norm, second: Norm) -> Tensor:
    """Each leaves the last step of its norm's backward pass to the one before."""
    y = depthwise_pending(pending(x), weight, 1, first, 2)
    return trim_channels(settle(depthwise_pending(y, weight, 1, second, 3)), len(weight))


CASES = [
    *(
        normed(
            f"depthwise_7x7 {shape} shared={shared}",
            partial(_seven, shared=shared),
            [shape],
            shape[1:2],
            "bias",
            [(shape[1], 1, 7, 7)],
        )
        for shape, shared in (
            ((3, 20, 9, 16), True),
            ((1, 8, 61, 5), False),
            ((2, 8, 23, 7), False),
            ((5, 40, 2, 3), True),
        )
    ),
    Case(
        "depthwise_7x7 with a fixed weight",
        _seven,
        normal((2, 8, 1, 8)),
        constants=normal((8, 1, 7, 7)),
    ),
    *(
        normed(
            f"depthwise_dilated {dilation} {kind.name} {width} {size}",
            partial(_dilated, dilation=dilation, kind=kind),
            maps(width, size=size),
            (width,) * (1 if mode == "bias" else 2),
            mode,
            [(width, 1, 3, 3)],
        )
        for dilation, kind, width, size, mode in (
            (2, Activation.RELU6, 20, (7, 9), "train"),
            (6, Activation.NONE, 136, (5, 8), "bias"),
            (4, Activation.SILU, 8, (9, 11), "eval"),
            (12, Activation.RELU, 8, (3, 2), "frozen"),
        )
    ),
    normed("depthwise_dilated twice", _dilated_twice, maps(24), (24, 24), "train", [(24, 1, 3, 3)]),
]
