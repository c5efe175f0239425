"""The 3×3 kernels by themselves, on integers that every sum holds exactly, and inside layers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from zoo import accelerate
from zoo.layers import freeze_bn
from zoo.ops.checks import harness
from zoo.ops.checks.convolutions import spatial_case
from zoo.ops.conv import spatial
from zoo.ops.runtime.backend import cuda_math

FAMILY = "3x3"
# Images, inputs, outputs, height and width.
SHAPES = [(2, 64, 64, 4, 56), (3, 24, 72, 5, 9), (1, 56, 16, 3, 61), (9, 8, 8, 1, 1)]
LARGE = [(40, 64, 192, 56, 56), (3, 64, 64, 224, 224), (7, 48, 136, 75, 113)]


def shapes(device, small, large):
    return [*small, *(large if device.type == "cuda" else [])]


def test_the_result_and_its_moments_are_exact(device, draw):
    for images, inputs, outputs, *size in shapes(device, SHAPES, LARGE):
        x, weight = draw(images, inputs, *size), draw(outputs, inputs, 3, 3)
        y, sums = spatial.convolve(x, weight, moments=True)
        assert torch.equal(y, F.conv2d(x.double(), weight.double(), padding=1).round().to(y.dtype))
        moments = torch.stack([y.double().pow(power).sum((0, 2, 3)) for power in (1, 2)])
        torch.testing.assert_close(sums.sum(0), moments, rtol=1e-6, atol=0)


def test_a_bias_brings_a_relu_that_lets_nan_through(device, draw):
    for images, inputs, outputs, *size in shapes(device, SHAPES[1:2], LARGE):
        x, weight, bias = draw(images, inputs, *size), draw(outputs, inputs, 3, 3), draw(outputs)
        expected = F.conv2d(x.double(), weight.double(), bias.double(), padding=1).round().relu()
        x[0, 0, 0, 0] = expected[0, :, :2, :2] = float("nan")
        y = spatial.convolve(x, weight, bias)[0]
        torch.testing.assert_close(y, expected.to(y.dtype), rtol=0, atol=0, equal_nan=True)


def test_the_inputs_gradient_is_exact(device, draw):
    for images, outputs, inputs, *size in shapes(device, SHAPES[1:3], LARGE):
        dy, weight = draw(images, outputs, *size), draw(outputs, inputs, 3, 3)
        expected = F.conv_transpose2d(dy.double(), weight.double(), padding=1).round()
        assert torch.equal(spatial.input_gradient(dy, weight), expected.to(dy.dtype))


def test_the_weights_gradient_is_exact(device, draw):
    small = [*SHAPES[1:], (2, 72, 8, 2, 3), (2, 8, 8, 4, spatial._WIDEST)]
    large = [*LARGE, (128, 160, 320, 7, 7), (64, 96, 208, 14, 14)]
    for images, inputs, outputs, *size in shapes(device, small, large):
        x, dy = draw(images, inputs, *size), draw(images, outputs, *size)
        shape = (outputs, inputs, 3, 3)
        expected = torch.nn.grad.conv2d_weight(x.double(), shape, dy.double(), padding=1).round()
        terms = spatial.weight_sums(dy, x).double()
        assert torch.equal(terms.sum(0), expected.permute(0, 2, 3, 1).flatten(1))


def test_the_pool_chooses_as_torch_does_among_equals(device, draw):
    for images, inputs, outputs, *size in shapes(device, SHAPES[1:3], LARGE):
        x, weight, bias = draw(images, inputs, *size), draw(outputs, inputs, 3, 3), draw(outputs)
        plain = F.conv2d(x.double(), weight.double(), bias.double(), padding=1).round()
        plain = plain.to(x.dtype).double().requires_grad_()
        expected = F.max_pool2d(plain.relu(), 2)
        dy = draw(*expected.shape)
        expected.backward(dy.double())
        y, choices = spatial.rectify_and_pool(x, weight, bias, True)
        spread, totals = spatial.unpool(dy, x, *choices, True)
        assert torch.equal(y.double(), expected)
        assert torch.equal(spread.double(), plain.grad)
        assert torch.equal(totals.double(), plain.grad.sum((0, 2, 3)))


def test_the_variance_survives_a_mean_of_a_thousand_deviations(device):
    x = 256 + 2.0 * (torch.rand(4, 8, 6, 59, device=device) < 0.016)
    identity = F.pad(torch.eye(8, device=device).view(8, 8, 1, 1), (1, 1, 1, 1))
    sums = spatial.convolve(x.bfloat16(), identity.bfloat16(), moments=True)[1]
    mean, square = sums.sum(0) / x[:, 0].numel()
    assert harness.relative_error(square - mean**2, x.double().var((0, 2, 3), correction=0)) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize(("mode", "pools"), [("train", False), ("frozen", False), ("frozen", True)])
def test_a_large_layer_matches_float64(mode, pools):
    case = spatial_case(64, 60, (151, 167), mode, pools)
    for dtype in (torch.bfloat16, torch.float16):
        harness.check_values(case, torch.device("cuda"), dtype)


@pytest.mark.parametrize("frozen", [False, True], ids=["training", "frozen"])
def test_a_plan_takes_the_kernels_and_agrees_with_the_libraries(device, monkeypatch, frozen):
    torch.manual_seed(0)
    layers = [nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()]
    layers += [nn.Conv2d(64, 60, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers)
    model = accelerate((freeze_bn(model) if frozen else model).to(device), replay=False)
    x = torch.randn(2, 64, 4, 50, device=device, dtype=torch.float16, requires_grad=True)
    dy = torch.randn(2, 60, 2, 25, device=device, dtype=torch.float16)
    launches = []
    for name in ("_forward", "_backward"):
        kernel = getattr(spatial, name)
        monkeypatch.setattr(
            spatial, name, lambda *a, kernel=kernel, **k: launches.append(k) or kernel(*a, **k)
        )

    @cuda_math(tf32=False, autotune=False, deterministic=True)
    def results():
        with torch.autocast(device.type, torch.float16):
            y = model(x)
        weights = [layers[0].weight, *layers[3].parameters()]
        return y, *torch.autograd.grad(y, [x, *weights], dy)

    theirs = results()
    assert not launches
    monkeypatch.setattr(spatial, "FEWEST_PIXELS", 0)
    ours = results()
    assert (len(launches), sum("pools" in fields for fields in launches)) == (6, 1)
    # The two paths round differently, which flips a few ReLUs and maxima.
    for actual, expected, bound in zip(ours, theirs, [1e-3, *[5e-2] * 4], strict=True):
        assert harness.relative_error(actual, expected) < bound
