"""The weights' gradients of a dense convolution that the 1×1 kernels do not take."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node

from zoo.ops.conv import packing, patches, spatial
from zoo.ops.conv.choose import Engine
from zoo.ops.conv.dense import Dense
from zoo.ops.conv.packing import Layout
from zoo.ops.runtime import side_stream


def weight_gradients(
    dy: Tensor,
    x: Tensor,
    weights: Sequence[Tensor],
    engine: Engine,
    library: Dense,
    *,
    layout: Layout,
    join: Node | None,
    affine: Tensor | None = None,
) -> list[Tensor]:
    """Given a `join`, the second stream may still be filling them until that node runs."""
    packed, gradients = library.weight, [torch.empty_like(weight) for weight in weights]

    def fill() -> None:
        if engine is Engine.SPATIAL:
            gradient = spatial.weight_sums(dy, x)
        else:
            gradient = library.weight_gradient(patches.with_channels(dy, len(packed)), x)
        packing.unpack(gradient, gradients, layout, x.dtype, affine)

    used = [dy, x, packed, *gradients, *([] if affine is None else [affine])]
    side_stream.run(fill, used, join)
    return gradients
