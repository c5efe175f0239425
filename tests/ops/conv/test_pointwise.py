"""The 1×1 kernels in each of their tiles, and against the libraries' path in whole blocks."""

import copy
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from zoo import accelerate
from zoo.layers import freeze_bn
from zoo.models.resnet import Bottleneck
from zoo.ops import kernels
from zoo.ops.checks import harness
from zoo.ops.checks.convolutions import residual_case
from zoo.ops.conv import back_to_back, pointwise, tiles
from zoo.ops.conv.convolution import convolve
from zoo.ops.conv.packing import Filters
from zoo.ops.image.activation import Activation
from zoo.ops.image.norm_act import settle
from zoo.ops.image.pending import Norm, Pending
from zoo.ops.runtime import binding, card
from zoo.ops.runtime.backend import cuda_math
from zoo.ops.runtime.families import WIDTHS


@pytest.fixture
def device(kernel_device):
    if not tiles.available(torch.empty(0, dtype=torch.bfloat16, device=kernel_device)):
        pytest.skip("The 1×1 kernels need compute capability 8.")
    with harness.as_a_large_batch():
        yield kernel_device


@pytest.fixture
def launches(monkeypatch):
    """The fields of each launch of the backward kernel."""
    seen, kernel = [], pointwise._backward
    monkeypatch.setattr(
        pointwise,
        "_backward",
        lambda dtype, **fields: seen.append(fields) or kernel(dtype, **fields),
    )
    return seen


@pytest.mark.parametrize("widths", WIDTHS, ids=str)
def test_each_tile_matches_float64(device, launches, widths):
    on_gpu = device.type == "cuda"
    case = residual_case(*widths, size=(91, 77) if on_gpu else (5, 9))
    for dtype in (torch.bfloat16, torch.float16)[: 1 + on_gpu]:
        harness.check_values(case, device, dtype)
    if card.of(device).is_timed:  # The widest tiles fit no smaller card.
        assert any(fields.get("settled") is not None for fields in launches)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_variance_survives_a_mean_of_a_thousand_deviations(device, dtype):
    # Most values are 256, which both dtypes hold exactly, as they do the few others.
    x = 256 + 2.0 * (torch.rand(4, 8, 16, 16, device=device) < 0.016)
    variance = torch.zeros(8, device=device)
    norm = Norm(8, None, None, torch.zeros_like(variance), variance, None, True, 1.0)
    identity = torch.eye(8, device=device).view(8, 8, 1, 1)
    y = convolve(Pending(x.to(dtype), 8), Filters((identity,)), (norm,))
    assert y.sums is not None
    settle(y)
    assert harness.relative_error(variance, x.double().var((0, 2, 3))) < 1e-6


def test_only_what_is_read_in_place_is_read_early(device, monkeypatch):
    seen, launch = [], binding._launch

    def watched(function, params, *more):
        if function is pointwise._backward._function:
            place = pointwise._backward._places["reads_early"][1]
            seen.append(pointwise._backward._struct.unpack(params)[place])
        return launch(function, params, *more)

    monkeypatch.setattr(binding, "_launch", watched)
    x = torch.randn(2, 8, 3, 3, device=device, dtype=torch.bfloat16)
    rows, weight = x.contiguous(memory_format=torch.channels_last), x.new_ones(8, 8, 1, 1)
    for dy in (rows, x):
        pointwise.backward(
            dy, rows, weight, tiles.Tiling([64, 64, 64, 256], 1), None, reads_early=True
        )
    assert seen == [True, False]


def test_nan_gets_through_a_pending_relu(device):
    x = torch.randn(2, 8, 3, 3, device=device, dtype=torch.float16)
    x[0, 0, 0, 0] = float("nan")
    norm = Norm(8, training=True)
    source = Pending(x, 8, (norm,), Activation.RELU)
    weight = torch.randn(8, 8, 1, 1, device=device)
    assert convolve(source, Filters((weight,)), (norm,)).x.isnan().all()


@pytest.mark.parametrize("frozen", [False, True], ids=["training", "frozen"])
def test_bottlenecks_finish_their_sums_and_masks_in_the_next_block(
    device, launches, monkeypatch, frozen
):
    torch.manual_seed(0)
    model = nn.Sequential(Bottleneck(8, 8, 1), Bottleneck(32, 8, 1), Bottleneck(32, 8, 1))
    model = accelerate((freeze_bn(model) if frozen else model).to(device), replay=False)
    dtype = torch.bfloat16 if frozen else torch.float16  # A norm is not folded in float16.
    x = torch.randn(3, 8, 5, 6, device=device, dtype=dtype, requires_grad=True)
    dy = torch.randn(3, 32, 5, 6, device=device, dtype=dtype)

    @cuda_math(tf32=False, autotune=False, deterministic=True)
    def gradients():
        with torch.autocast(device.type, dtype):
            y = model(x)
        return torch.autograd.grad(y, [x, *model.parameters()], dy)

    ours = gradients()
    joined = [each for each in launches if each["addend"] is not None and each["activation"]]
    assert (len(launches), len(joined)) == (7, 2)
    monkeypatch.setattr(tiles, "available", lambda *_: False)
    for actual, expected in zip(ours, gradients(), strict=True):
        # In training the two paths round the forward pass differently, which flips a few ReLUs.
        assert harness.relative_error(actual, expected) < (
            2 * torch.finfo(dtype).eps if frozen else 5e-2
        )


@pytest.mark.parametrize("frozen", [False, True], ids=["after a projection", "back to back"])
def test_bottlenecks_round_no_worse_than_torch(device, launches, monkeypatch, frozen):
    torch.manual_seed(0)
    model = nn.Sequential(Bottleneck(64, 64, 1), Bottleneck(256, 64, 1), Bottleneck(256, 128, 2))
    for parameter in model.parameters():
        if parameter.dim() == 1:
            nn.init.uniform_(parameter, 0.3, 1)
    model = accelerate((freeze_bn(model) if frozen else model).to(device), replay=False)
    # With fewer pixels, a few flipped ReLUs would decide both errors.
    images = 64 if device.type == "cuda" else 4
    x = torch.randn(images, 64, 9, 10, device=device, dtype=torch.bfloat16, requires_grad=True)
    dy = torch.randn(images, 512, 5, 5, device=device, dtype=torch.bfloat16)
    kernel = Mock(wraps=back_to_back._kernel)
    monkeypatch.setattr(back_to_back, "_kernel", kernel)
    monkeypatch.setattr(back_to_back, "FEWEST_PIXELS", 0)

    def gradients(model, x):
        with torch.autocast(device.type, torch.bfloat16):
            y = model(x)
        found = torch.autograd.grad(y, [x, *model.parameters()], dy.to(y.dtype))
        return torch.cat([each.flatten() for each in found])

    ours = gradients(model, x)
    with kernels("reference"):
        plain, exact = gradients(model, x), gradients(copy.deepcopy(model).double(), x.double())
    assert harness.relative_error(ours, exact) < 2 * harness.relative_error(plain, exact)
    sums = [each for each in launches if each.get("settled") is not None]
    if card.of(device).is_timed:
        assert (kernel.call_count, len(sums)) == ((2, 0) if frozen else (0, 2))
