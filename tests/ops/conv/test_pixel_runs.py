"""3×3 convolutions of few channels on runs of pixels, with integers that every sum holds."""

import pytest
import torch
import torch.nn.functional as F

from tests.ops.emulator import H100, emulate
from zoo.ops.conv import pixel_runs, spatial
from zoo.ops.conv.choose import choose
from zoo.ops.conv.convolution import convolve
from zoo.ops.conv.packing import Filters
from zoo.ops.image.layout import trim_channels
from zoo.ops.image.pending import Norm, Pending

FAMILY = "3x3"


@pytest.mark.parametrize(("inputs", "outputs", "width", "run"), [(16, 12, 188, 4), (30, 32, 94, 2)])
def test_the_result_its_moments_and_the_gradients_are_exact(
    draw, monkeypatch, inputs, outputs, width, run
):
    monkeypatch.setattr(spatial, "FEWEST_PIXELS", 0)
    monkeypatch.setattr(pixel_runs, "LEAST_WIDTH", 0)
    x, dy = draw(2, inputs, 3, width).requires_grad_(), draw(2, outputs, 3, width)
    weight = draw(outputs, inputs, 3, 3).float().requires_grad_()
    source, filters = Pending(x, inputs), Filters((weight,), padding=(1, 1))
    assert choose(source, filters).run == run
    y = convolve(source, filters, (Norm(outputs, training=True),))
    ours, exact = trim_channels(y.x, outputs), F.conv2d(x.double(), weight.double(), padding=1)
    assert torch.equal(ours, exact.round().to(x.dtype))
    moments = torch.stack([ours.double().pow(power).sum((0, 2, 3)) for power in (1, 2)])
    torch.testing.assert_close(y.sums.sum(0)[:, :outputs], moments, rtol=1e-6, atol=0)
    gradients = [
        torch.autograd.grad(each, [x, weight], dy.to(each.dtype)) for each in (ours, exact)
    ]
    for actual, expected in zip(*gradients, strict=True):
        assert torch.equal(actual, expected.round())


@pytest.mark.parametrize(
    ("shape", "outputs", "stride", "run"),
    [
        ((16, 16, 384, 384), 16, 1, 4),
        ((16, 32, 384, 384), 16, 1, 2),
        ((16, 32, 192, 192), 32, 1, 2),
        ((16, 16, 384, 382), 16, 1, 1),
        ((16, 24, 384, 384), 24, 1, 1),
        ((128, 32, 32, 32), 32, 1, 1),
        ((16, 16, 384, 384), 16, 2, 1),
        ((16, 64, 192, 192), 32, 1, 1),
        ((1, 16, 192, 192), 16, 1, 1),
    ],
)
def test_other_layers_stay_as_they_are(shape, outputs, stride, run):
    x = torch.empty(1, dtype=torch.bfloat16).expand(shape)
    filters = Filters((torch.empty(outputs, shape[1], 3, 3),), (stride, stride), (1, 1))
    with emulate(H100):
        assert choose(Pending(x, shape[1]), filters).run == run
