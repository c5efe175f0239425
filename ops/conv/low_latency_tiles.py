"""Whether the low-latency kernel takes a convolution on a card, and in which tile."""

from functools import lru_cache
from itertools import product
from math import ceil
from typing import NamedTuple

from zoo.ops.runtime.card import Card

#: In the median layer of a network. ResNet-50 gains at 196, and no longer at 784.
MOST_PIXELS = 400
# For each multiprocessor: multiplications, and the values that a fused depthwise layer computes.
_MOST_WORK, _MOST_DEPTHWISE = 2_400_000, 3500
# Storing a result takes as long as so many multiplications.
_STORE = 128
# Each block first loads all of a depthwise layer's filters.
_WIDEST_DEPTHWISE = 512
# As in low_latency.cu.
_CHUNK, _TAPS = 32, 9
_SHAPES = tuple(product((16, 32), (16, 32, 64)))
_DEPTHWISE_SHAPES = tuple(product((8, 16), (32, 64)))


class Product(NamedTuple):
    """A convolution as a product of matrices. Its channels are padded."""

    pixels: int
    outputs: int
    depth: int
    #: Whether a depthwise 3×3 makes its input.
    depthwise: bool = False

    @property
    def chunks(self) -> int:
        return -(-self.depth // _CHUNK)


class Tile(NamedTuple):
    """A warp's pixels and filters, a block's warps, and how many of them share the depth."""

    height: int
    width: int
    warps: int
    splits: int

    @property
    def pixels(self) -> int:
        """Of a block."""
        return self.height * self.warps // self.splits

    def blocks(self, work: Product) -> int:
        return -(-work.pixels // self.pixels) * -(-work.outputs // self.width)

    def shared_bytes(self, work: Product) -> int:
        """`Layout` in low_latency.cu, with a shortcut."""
        terms = work.chunks * _CHUNK
        table = (terms + _CHUNK) * (4 * _TAPS if work.depthwise else 1)
        sums = 4 * self.height * self.warps * (self.width + 4)
        return max(2 * self.width * (terms + 4) + table, sums) + 2 * self.width * (4 + self.pixels)


def fitting(work: Product, gpu: Card) -> list[Tile]:
    shapes = product(_DEPTHWISE_SHAPES if work.depthwise else _SHAPES, (4, 8), (1, 2, 4, 8))
    tiles = [
        Tile(*shape, n, splits) for shape, n, splits in shapes if splits <= min(n, work.chunks)
    ]
    return [tile for tile in tiles if tile.shared_bytes(work) <= gpu.shared_bytes]


def _cost(tile: Tile, work: Product, gpu: Card) -> float:
    """The counts are weighted to fit the times of ResNet-50's and MobileNetV2's layers."""
    load = tile.blocks(work) / gpu.multiprocessors
    blocks, steps = ceil(load), -(-work.chunks // tile.splits)
    # Each count, and its weight without a depthwise layer and with one.
    terms = (
        (blocks * work.chunks * tile.pixels, 4, 4),  # The busiest multiprocessor loads x,
        (blocks * tile.warps * steps * tile.width, 2, 1),  # reads filters from shared memory,
        (blocks * tile.warps, 570, 80),  # and starts warps.
        (load * work.chunks * tile.width, 37, 22),  # The whole card loads filters.
        (work.chunks * tile.width / tile.warps, 0, 9),  # One warp loads filters,
        (steps * tile.height, 100, 156),  # loads x,
        (tile.pixels * tile.width / tile.warps, 10, 0),  # and stores results.
    )
    return sum([count * weights[work.depthwise] for count, *weights in terms])


@lru_cache(4096)
def choose(work: Product, gpu: Card) -> Tile | None:
    if work.pixels * work.outputs * (work.depth + _STORE) > _MOST_WORK * gpu.multiprocessors:
        return None
    if work.depthwise:
        # Every 64 outputs compute the depthwise layer anew.
        values = work.pixels * work.depth * -(-work.outputs // 64)
        if work.depth > _WIDEST_DEPTHWISE or values > _MOST_DEPTHWISE * gpu.multiprocessors:
            return None
    return min(fitting(work, gpu), key=lambda tile: _cost(tile, work, gpu), default=None)
