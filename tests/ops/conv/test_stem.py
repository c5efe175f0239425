"""The stem's kernels, on sizes that end inside a unit, a strip and a window."""

import copy

import pytest
import torch
from torch import nn

from tests.models.parity import assert_as_accurate
from zoo import accelerate
from zoo.ops.checks import harness
from zoo.ops.checks.convolutions import stem_case
from zoo.ops.conv import stem, tiles
from zoo.ops.conv.packing import Filters
from zoo.ops.image.norm_act import settle
from zoo.ops.image.pending import Norm
from zoo.ops.image.window import make_window

PADDED, CEILED, FLOORED = (make_window(3, 2, *rest) for rest in ((1, False), (0, True), (0, False)))

STEMS = [
    ((64, 3, 7, 7), 2, (11, 14), "train", CEILED),
    ((8, 3, 7, 7), 2, (12, 229), "frozen", PADDED),
    ((24, 3, 3, 3), 2, (10, 451), "train", PADDED),
    ((16, 1, 3, 3), 1, (8, 223), "train", CEILED),
    ((8, 2, 3, 3), 1, (6, 114), "eval", FLOORED),
    ((8, 3, 3, 3), 1, (38, 6), "train", FLOORED),
    ((8, 3, 3, 3), 1, (4, 112), "train", make_window(3, 2, 1, True)),
    ((40, 3, 3, 3), 1, (5, 113), "bias", None),
    ((32, 3, 3, 3), 2, (37, 9), "train", None),
    ((8, 3, 7, 7), 2, (1, 3), "train", None),
]


@pytest.fixture
def launches(kernel_device, monkeypatch):
    if not tiles.available(torch.empty(0, dtype=torch.bfloat16, device=kernel_device), "stem"):
        pytest.skip("The stem's kernels need compute capability 8.")
    seen, kernel = [], stem._backward
    monkeypatch.setattr(
        stem, "_backward", lambda dtype, **fields: seen.append(fields) or kernel(dtype, **fields)
    )
    return seen


@pytest.mark.parametrize("case", [stem_case(*each) for each in STEMS], ids=str)
def test_matches_float64(kernel_device, launches, case):
    for dtype in (torch.bfloat16, torch.float16)[: 1 + (kernel_device.type == "cuda")]:
        harness.check_values(case, kernel_device, dtype)
    assert launches


@pytest.mark.parametrize("training", [True, False], ids=["training", "fixed"])
def test_a_pooled_stem_hands_its_norm_to_a_pointwise_layer(kernel_device, launches, training):
    first = [nn.Conv2d(3, 12, 7, 2, 3), nn.BatchNorm2d(12), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    plain = nn.Sequential(*first, nn.Conv2d(12, 8, 1, bias=False), nn.BatchNorm2d(8))
    nn.init.uniform_(plain[1].weight, -1, 1)
    ours = accelerate(copy.deepcopy(plain.train(training)))
    options = (kernel_device, torch.bfloat16, torch.contiguous_format)
    assert_as_accurate(ours, plain, (3, 3, 22, 19), *options, input_gradient=False)
    assert launches and all(fields["pools"] for fields in launches)


def test_the_variance_survives_a_mean_of_a_thousand_deviations(kernel_device, launches):
    x = 256 + 2.0 * (torch.rand(4, 1, 18, 18, device=kernel_device) < 0.016)
    weight = torch.zeros(8, 1, 3, 3, device=kernel_device)
    weight[:, :, 1, 1] = 1
    variance = torch.zeros(8, device=kernel_device)
    norm = Norm(8, None, None, torch.zeros_like(variance), variance, None, True, 1.0)
    settle(stem.pending(x.bfloat16(), Filters((weight,), padding=(1, 1)), (norm,), PADDED))
    assert harness.relative_error(variance, x.double().var().expand(8)) < 1e-6
