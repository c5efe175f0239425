"""Every tile of the low-latency kernel, and the geometries that its windows must get right."""

import pytest
import torch
import torch.nn.functional as F

from zoo.ops.checks import harness, inference
from zoo.ops.checks.images import RELU, pending
from zoo.ops.conv import low_latency, low_latency_tiles
from zoo.ops.conv.low_latency_tiles import Product, Tile
from zoo.ops.conv.packing import Filters
from zoo.ops.image import shuffle
from zoo.ops.runtime import card


@pytest.fixture(autouse=True)
def hopper(kernel_device):
    if card.of(kernel_device).architecture != 90:
        pytest.skip("The low-latency kernel runs on compute capability 9.")


@pytest.mark.parametrize("depthwise", [False, True])
def test_every_tile(kernel_device, depthwise, monkeypatch):
    case = inference.dense_case(3, 40, 68, 2, RELU)
    case = inference.depthwise_case(100, 68, 1) if depthwise else case
    tiles = low_latency_tiles.fitting(Product(1, 72, 360, depthwise), card.of(kernel_device))
    # A CPU takes every shape of a warp, with some of the splits.
    for tile in tiles if kernel_device.type == "cuda" else tiles[::6]:
        monkeypatch.setattr(low_latency_tiles, "choose", lambda *_, tile=tile: tile)
        harness.check_values(case, kernel_device, torch.bfloat16)


@pytest.mark.parametrize(
    ("size", "stride", "padding", "groups", "dtype"),
    [
        ((1, 7), (1, 1), (0, 3), 1, torch.float32),
        ((15, 2), (1, 3), (7, 0), 1, torch.float16),
        ((1, 1), (2, 2), (3, 20), 1, torch.bfloat16),
        ((4, 4), (4, 4), (0, 0), 2, torch.float32),
    ],
    ids=str,
)
@torch.no_grad()
def test_whole_numbers_come_out_exactly(kernel_device, size, stride, padding, groups, dtype):
    x = torch.randint(-2, 3, (2, 16, 9, 5), device=kernel_device).half()
    weight = torch.randint(-2, 3, (10, 16 // groups, *size), device=kernel_device)
    weight = weight.to(dtype, memory_format=torch.channels_last)
    filters = Filters((weight,), stride, padding, groups, groups)
    y = low_latency.convolve(pending(x), filters, Tile(16, 16, 8, 2))
    shuffled = shuffle.reference(x.double(), groups)
    expected = F.conv2d(shuffled, weight.double(), None, stride, padding, 1, groups)
    assert torch.equal(y.double(), F.pad(expected, (0, 0, 0, 0, 0, 6)))
