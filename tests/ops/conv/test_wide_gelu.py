"""The MLP whose GELU lies in the wide kernel's stores, by itself and inside networks."""

import copy

import pytest
import torch
import torch.nn.functional as F
from timm.models.convnext import ConvNeXtBlock
from torch import nn

from tests.models.parity import assert_as_accurate
from tests.ops.emulator import H100, emulate
from zoo import accelerate
from zoo.ops.checks import harness, wide_layers
from zoo.ops.conv import wide, wide_gelu
from zoo.ops.conv.choose import Epilogue, choose
from zoo.ops.conv.convolution import convolve, convolve_gelu
from zoo.ops.conv.packing import Filters
from zoo.ops.image.pending import Norm, Pending

FAMILY = "wide"


@pytest.fixture
def launches(monkeypatch):
    """What each launch gives, with any batch taken for a large one."""
    seen, kernel = [], wide_gelu._kernel

    def record(dtype, **fields):
        forward = "result" if fields.get("derivative") is None else "result and derivative"
        seen.append("gradient" if "behind" in fields else forward)
        kernel(dtype, **fields)

    monkeypatch.setattr(wide_gelu, "_kernel", record)
    monkeypatch.setattr(wide, "ANY_BATCH", True)
    return seen


def first_layer(x, weight, bias):
    return convolve_gelu(Pending(x, x.shape[1]), Filters((weight,)), (Norm(len(bias), bias=bias),))


def test_each_element_of_many_tiles_is_within_a_rounding(draw, launches):
    large = [(128, 96, 384, 28, 28), (33, 384, 1536, 14, 14)] * draw(1).is_cuda
    for images, inputs, hidden, *size in [(11, 72, 256, 7, 13), *large]:
        x, dy = draw(images, inputs, *size), draw(images, inputs, *size)
        up, down = draw(hidden, inputs, 1, 1) / 8, draw(inputs, hidden, 1, 1)
        bias = draw(hidden).float().requires_grad_()
        before = F.conv2d(x.double(), up.double(), bias.double()).to(x.dtype).double()
        after, y = F.gelu(before), first_layer(x, up, bias)
        (slopes,) = torch.autograd.grad(after.sum(), before)
        bounds = {"rtol": torch.finfo(x.dtype).eps, "atol": 1e-6}
        torch.testing.assert_close(y.x.double(), after, **bounds)
        torch.testing.assert_close(y.derivative.values.double(), slopes, **bounds)

        z = convolve(y, Filters((down,))).x
        dx, sums = torch.autograd.grad(z, [y.x, bias], dy)
        product = F.conv_transpose2d(dy.double(), down.double()).round().to(x.dtype)
        assert torch.equal(dx, product * y.derivative.values)
        assert harness.relative_error(sums, dx.double().sum((0, 2, 3))) < 1e-6
        assert launches[-2:] == ["result and derivative", "gradient"]


def test_nan_gets_through_and_stays_in_its_pixel(draw, launches):
    x = draw(1, 8, 3, 3)
    x[0, 0, 1, 1] = float("nan")
    y = first_layer(x.requires_grad_(), draw(128, 8, 1, 1), draw(128))
    for result in (y.x, y.derivative.values):
        assert torch.equal(result.isnan(), x[:, :1].isnan().expand_as(result))


@pytest.mark.parametrize(
    ("name", "expected"),
    [("MLP", ["result and derivative", "gradient"]), ("GELU", ["result and derivative"])],
)
def test_the_cases_take_the_kernel(device, launches, name, expected):
    (case,) = [case for case in wide_layers.CASES if name in case.name]
    inputs = harness._draw(case, device, torch.bfloat16, "channels_last")
    harness._run(case.function, inputs, "channels_last")
    assert launches == expected


def blocks(**options):
    block = ConvNeXtBlock(32, kernel_size=3, ls_init_value=1.0, **options)
    return nn.Sequential(nn.Conv2d(8, 32, 1), block, nn.Conv2d(32, 8, 1))


@pytest.mark.parametrize("options", [{}, {"conv_mlp": True, "conv_bias": False}], ids=str)
def test_a_convnext_block_takes_it(device, launches, options):
    plain = blocks(**options)
    ours = accelerate(copy.deepcopy(plain), replay=False)
    assert_as_accurate(ours, plain, (2, 8, 5, 6), device, torch.bfloat16)
    assert {"result and derivative", "gradient"} <= set(launches)


@pytest.mark.parametrize(
    ("learned", "expected"),
    [
        ("fc1.bias", ["result and derivative", "gradient"]),
        ("fc1.weight", ["result and derivative", "gradient"]),
        ("fc2.weight", ["result"]),
    ],
)
def test_any_parameter_may_learn_alone(device, launches, learned, expected):
    plain = blocks().to(device).requires_grad_(False)
    parameter = plain[1].mlp.get_parameter(learned).requires_grad_()
    x = torch.randn(2, 8, 5, 6, device=device)

    def gradient(model):
        with torch.autocast(device.type, torch.bfloat16):
            return torch.autograd.grad(model(x).float().square().sum(), parameter)[0]

    theirs = gradient(plain)
    assert harness.relative_error(gradient(accelerate(plain, replay=False)), theirs) < 2e-2
    assert launches == expected


@pytest.mark.parametrize(
    ("shape", "outputs", "expected"),
    [
        ((128, 96, 56, 56), 384, True),
        ((128, 768, 7, 7), 3072, True),
        ((2, 768, 7, 7), 3072, False),
        ((128, 80, 56, 56), 320, False),
        ((128, 2048, 7, 7), 8192, False),
    ],
)
def test_the_libraries_keep_the_other_shapes(shape, outputs, expected):
    x = torch.empty(1, dtype=torch.bfloat16).expand(shape)
    filters = Filters((torch.empty(1).expand(outputs, shape[1], 1, 1),))
    with emulate(H100._replace(multiprocessors=132)):
        assert choose(Pending(x, shape[1]), filters, Epilogue.GELU).applies_gelu == expected
