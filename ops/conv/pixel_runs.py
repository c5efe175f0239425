"""A 3×3 convolution of few channels, recast as one of runs of neighbouring pixels.

With 16 or 32 channels, neither cuDNN nor our 3×3 kernels fill their matrix instructions. In
channels_last a run of pixels already is one pixel of more channels, so only the weight changes.
"""

import torch.nn.functional as F

from zoo.ops.conv import spatial, tiles
from zoo.ops.conv.packing import Filters
from zoo.ops.conv.patches import with_channels
from zoo.ops.image.layout import as_operand, padded, pixels
from zoo.ops.image.norm_act import settle
from zoo.ops.image.pending import Pending

# The channels that fill the kernels' products, and the runs that gain.
_DEPTH, _RUNS = 64, (2, 4)
#: On narrower maps, rearranging the weight costs about as much as the runs save, or more.
LEAST_WIDTH = 160


def length(source: Pending, filters: Filters) -> int:
    """Of the runs, or 1 to leave the layer as it is."""
    x, (weight, *others) = source.x, filters.weights
    run, rest = divmod(_DEPTH, padded(max(filters.inputs, filters.outputs)))
    if rest or run not in _RUNS or others or source.shared or not tiles.available(x, "3x3"):
        return 1
    geometry = (*weight.shape[2:], *filters.stride, *filters.padding)
    plain = geometry == (3, 3, 1, 1, 1, 1) and filters.groups == filters.shuffle == 1
    large = x.shape[3] >= LEAST_WIDTH and pixels(x) >= run * spatial.FEWEST_PIXELS
    return run if plain and large and x.shape[3] % run == 0 else 1


def joined(source: Pending, filters: Filters, run: int) -> tuple[Pending, Filters]:
    """The input and the filters of the same convolution on runs."""
    filters.require_input(source.x)
    x = as_operand(settle(source))
    x = with_channels(x, run * x.shape[1])
    inputs, outputs, margin = padded(filters.inputs), padded(filters.outputs), 2 * run - 2
    zeros = (margin, margin, 0, 0, 0, inputs - filters.inputs, 0, outputs - filters.outputs)
    # Each pixel of a run has its three taps at another place among three runs.
    taps = F.pad(filters.weights[0].float(), zeros).unfold(3, 3 * run, 1).flip(3)
    weight = taps.unflatten(4, (3, run)).permute(3, 0, 5, 1, 2, 4)
    weight = weight.reshape(run * outputs, run * inputs, 3, 3)
    return Pending(x, x.shape[1]), filters._replace(weights=(weight,))


def parted(y: Pending, run: int, width: int) -> Pending:
    """The result as single pixels of `width` channels, with their moments."""
    sums = None if y.sums is None else y.sums.unflatten(2, (run, -1)).sum(2)
    return Pending(with_channels(y.x, padded(width)), width, sums=sums)
