"""Whether the low-latency kernel takes a convolution on a card, and in which tile."""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

from zoo.ops.runtime.card import Card

#: Multiplications for each multiprocessor.
MOST_WORK = 1 << 22
# As in low_latency.cu.
_CHUNK, _TAPS = 32, 9
_SHAPES = tuple(product((16, 32), (8, 16, 32, 64)))
_DEPTHWISE_SHAPES = tuple(product((8, 16), (16, 32, 64)))


class Product(NamedTuple):
    """A convolution as a product of matrices. Its channels are padded."""

    pixels: int
    outputs: int
    depth: int
    #: Whether a depthwise 3×3 makes its input.
    depthwise: bool = False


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
        terms = -(-work.depth // _CHUNK) * _CHUNK
        table = (terms + _CHUNK) * (4 * _TAPS if work.depthwise else 1)
        sums = 4 * self.height * self.warps * (self.width + 4)
        return max(2 * self.width * (terms + 4) + table, sums) + 2 * self.width * (6 + self.pixels)


def fitting(work: Product, gpu: Card, warps: tuple[int, ...] = (8,)) -> list[Tile]:
    shapes = _DEPTHWISE_SHAPES if work.depthwise else _SHAPES
    tiles = [
        Tile(*shape, n, 1 << i) for shape in shapes for n in warps for i in range(n.bit_length())
    ]
    return [tile for tile in tiles if tile.shared_bytes(work) <= gpu.shared_bytes]


def cost(tile: Tile, work: Product, gpu: Card) -> float:
    """The bytes that the busiest multiprocessor loads."""
    reads = 3 * _TAPS if work.depthwise else 1
    each = work.depth * (2 * reads * tile.pixels + 3 * tile.width) + 16_000
    each += 2 * tile.warps * tile.height * tile.width
    crowded = gpu.blocks(tile.shared_bytes(work)) < 2
    return -(-tile.blocks(work) // gpu.multiprocessors) * each * (1.3 if crowded else 1)


@lru_cache(4096)
def choose(work: Product, gpu: Card) -> Tile | None:
    if work.pixels * work.outputs * work.depth > MOST_WORK * gpu.multiprocessors:
        return None
    return min(fitting(work, gpu), key=lambda tile: cost(tile, work, gpu), default=None)
