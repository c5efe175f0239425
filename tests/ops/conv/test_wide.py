"""The wide kernel by itself, on integers that every sum holds exactly, and inside layers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.ops.emulator import H100, emulate
from zoo import accelerate
from zoo.layers import freeze_bn
from zoo.ops.checks import harness, wide_layers
from zoo.ops.conv import wide
from zoo.ops.conv.choose import Engine, Epilogue, choose
from zoo.ops.conv.packing import Filters
from zoo.ops.image.pending import Pending
from zoo.ops.runtime.backend import cuda_math

FAMILY = "wide"
# Images, inputs, outputs, height, width, and the filter's size and stride.
SHAPES = [
    (3, 24, 136, 9, 8, 3, 1),
    (11, 72, 16, 7, 13, 1, 1),
    (2, 16, 88, 7, 10, 3, 2),
    (2, 104, 8, 8, 7, 1, 2),
]
LARGE = [
    (40, 128, 128, 28, 28, 3, 1),
    (33, 256, 1024, 14, 14, 1, 1),
    (9, 128, 192, 29, 30, 3, 2),
    (16, 512, 1024, 28, 28, 1, 2),
]


def layers(draw, shapes=SHAPES):
    """Each one's input, weight and stride."""
    for images, inputs, outputs, *size, side, stride in shapes + LARGE * draw(1).is_cuda:
        yield draw(images, inputs, *size), draw(outputs, inputs, side, side), stride


def product(x, weight, stride, bias=None):
    y = F.conv2d(x.double(), weight.double(), bias, stride, weight.shape[2] // 2)
    return y.round().to(x.dtype)


def gradient(dy, x, weight, stride):
    geometry = (stride, weight.shape[2] // 2)
    dx = torch.nn.grad.conv2d_input(x.shape, weight.double(), dy.double(), *geometry)
    return dx.round().to(x.dtype)


def bits(open_):
    rows = open_.permute(0, 2, 3, 1).reshape(-1, 8).int()
    return (rows << torch.arange(8, device=rows.device)).sum(1).to(torch.uint8)


def assert_sums(sums, *terms):
    expected = torch.stack([term.double().sum((0, 2, 3)) for term in terms])
    torch.testing.assert_close(sums.sum(0), expected, rtol=1e-6, atol=0)


def test_the_result_and_its_moments_are_exact(draw):
    for x, weight, stride in layers(draw):
        y, sums = wide.convolve(x, weight, stride, moments=True)
        assert torch.equal(y, product(x, weight, stride))
        assert_sums(sums, y, y.double() ** 2)


def test_a_bias_brings_a_relu_that_lets_nan_through(draw):
    for x, weight, stride in layers(draw, SHAPES[2:3]):
        bias = draw(len(weight))
        expected = product(x, weight, stride, bias.double()).relu()
        x[0, 0, 0, 0] = float("nan")
        reach = 2 if (weight.shape[2], stride) == (3, 1) else 1
        expected[0, :, :reach, :reach] = float("nan")
        y, _ = wide.convolve(x, weight, stride, bias)
        torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)


def test_the_inputs_gradient_and_its_norms_sums_are_exact(draw):
    for x, weight, stride in layers(draw):
        dy, addend = draw(*product(x, weight, stride).shape), draw(*x.shape)
        open_, affine = draw(*x.shape) > 0, draw(4, x.shape[1]).float()
        expected = (gradient(dy, x, weight, stride) + addend) * open_
        fields = {"behind": x, "mask": bits(open_), "affine": affine}
        dx, sums = wide.input_gradient(dy, x, weight, stride, addend, **fields)
        assert dx is addend and torch.equal(dx, expected)
        assert_sums(sums, dx, dx * (x - affine[2].view(-1, 1, 1)))


def test_a_relus_result_masks_the_gradient(draw):
    for x, weight, stride in layers(draw, SHAPES[2:3]):
        dy = draw(*product(x, weight, stride).shape)
        dx, _ = wide.input_gradient(dy, x, weight, stride, None, behind=x)
        assert torch.equal(dx, gradient(dy, x, weight, stride) * (x > 0))


def test_the_variance_survives_a_mean_of_a_thousand_deviations(device):
    x = 256 + 2.0 * (torch.rand(4, 8, 6, 59, device=device) < 0.016)
    identity = torch.eye(8, device=device).view(8, 8, 1, 1)
    sums = wide.convolve(x.bfloat16(), identity.bfloat16(), 1, moments=True)[1]
    mean, square = sums.sum(0) / x[:, 0].numel()
    assert harness.relative_error(square - mean**2, x.double().var((0, 2, 3), correction=0)) < 1e-6


@pytest.fixture
def launches(monkeypatch):
    """For each launch of the kernel, whether it goes backward and the tensors that it has."""
    seen, kernel, names = [], wide._kernel, ("backward", "sums", "addend", "behind", "bias")

    def record(dtype, **fields):
        seen.append(" ".join(name for name in names if fields.get(name) is not None))
        kernel(dtype, **fields)

    monkeypatch.setattr(wide, "_kernel", record)
    return seen


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (0, ["sums", "backward sums addend behind"]),
        (1, ["sums", "backward sums behind"]),
        (2, ["backward addend behind"]),
        (3, ["bias"]),
    ],
)
def test_the_cases_take_the_kernel(device, launches, index, expected):
    inputs = harness._draw(wide_layers.CASES[index], device, torch.bfloat16, "channels_last")
    harness._run(wide_layers.CASES[index].function, inputs, "channels_last")
    assert launches == expected


@pytest.mark.gpu
@pytest.mark.parametrize("case", wide_layers.cases(3, 15, 16), ids=str)
def test_layers_of_several_tiles_match_float64(case):
    for dtype in (torch.bfloat16, torch.float16):
        harness.check_values(case, torch.device("cuda"), dtype)


@pytest.mark.parametrize("frozen", [False, True], ids=["training", "frozen"])
def test_a_plan_leaves_the_relus_gradient_to_the_kernel(device, launches, monkeypatch, frozen):
    layers = []
    for inputs in (8, 128):
        layers += [nn.Conv2d(inputs, 128, 3, padding=1, bias=False), nn.BatchNorm2d(128), nn.ReLU()]
    model = nn.Sequential(*layers)
    model = accelerate((freeze_bn(model) if frozen else model).to(device), replay=False)
    x = torch.randn(2, 8, 7, 9, device=device, dtype=torch.bfloat16, requires_grad=True)
    dy = torch.randn(2, 128, 7, 9, device=device, dtype=torch.bfloat16)

    @cuda_math(tf32=False, autotune=False, deterministic=True)
    def results():
        with torch.autocast(device.type, torch.bfloat16):
            y = model(x)
        return y, *torch.autograd.grad(y, [x, layers[0].weight, layers[3].weight], dy)

    theirs = results()
    assert not launches
    monkeypatch.setattr(wide, "ANY_BATCH", True)
    ours = results()
    assert launches == (["bias", "backward behind"] if frozen else ["sums", "backward sums behind"])
    # The two paths round differently, which flips a few ReLUs.
    for actual, expected, bound in zip(ours, theirs, [8e-3, *[1e-1] * 3], strict=True):
        assert harness.relative_error(actual, expected) < bound


@pytest.mark.parametrize(
    ("shape", "outputs", "size", "stride", "epilogue", "expected"),
    [
        ((128, 256, 14, 14), 256, 3, 1, Epilogue.RELU, (True, True)),
        ((128, 256, 14, 14), 256, 3, 1, Epilogue.ADD_RELU, (False, True)),
        ((128, 256, 28, 28), 256, 3, 2, Epilogue.RELU, (False, True)),
        ((128, 512, 7, 7), 2048, 1, 1, Epilogue.MOMENTS, (True, False)),
        ((128, 512, 7, 7), 2048, 1, 1, Epilogue.RELU, (False, False)),
        ((128, 192, 7, 7), 384, 3, 1, Epilogue.MOMENTS, (True, False)),
        ((128, 96, 14, 14), 208, 3, 1, Epilogue.MOMENTS, (False, False)),
        ((64, 512, 7, 7), 512, 3, 1, Epilogue.MOMENTS, (False, False)),
        ((64, 256, 56, 56), 256, 3, 1, Epilogue.RELU, (False, False)),
    ],
)
def test_the_libraries_keep_the_other_shapes(shape, outputs, size, stride, epilogue, expected):
    x = torch.empty(1, dtype=torch.bfloat16).expand(shape)
    weight = torch.empty(1).expand(outputs, shape[1], size, size)
    filters = Filters((weight,), (stride, stride), (size // 2,) * 2)
    with emulate(H100._replace(multiprocessors=132)):
        route = choose(Pending(x, shape[1]), filters, epilogue)
    assert (route.result is Engine.WIDE, route.input_gradient is Engine.WIDE) == expected
