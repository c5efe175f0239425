"""The wide kernel by itself, on integers that every sum holds exactly, and inside layers."""

import pytest
import torch
import torch.nn.functional as F

from zoo.ops.checks import harness
from zoo.ops.conv import tiles, wide

# Images, inputs, outputs, height, width, and the filter's size, stride and padding.
SHAPES = [
    (3, 24, 136, 9, 8, 3, 1, 1),
    (9, 72, 16, 7, 13, 1, 1, 0),
    (2, 16, 88, 7, 10, 3, 2, 1),
    (2, 104, 8, 6, 5, 1, 2, 0),
    (1, 8, 8, 8, 7, 4, 2, 0),
]
LARGE = [
    (40, 128, 128, 28, 28, 3, 1, 1),
    (33, 256, 1024, 14, 14, 1, 1, 0),
    (9, 144, 288, 29, 30, 3, 2, 1),
    (64, 512, 1024, 28, 28, 1, 2, 0),
    (5, 24, 64, 75, 113, 5, 1, 2),
]


@pytest.fixture
def device(kernel_device):
    if not tiles.available(torch.empty(0, dtype=torch.bfloat16, device=kernel_device), "wide"):
        pytest.skip("The wide kernel needs compute capability 9.")
    return kernel_device


@pytest.fixture
def draw(device):
    def integers(*shape):
        x = torch.randint(-2, 3, shape).to(device, torch.bfloat16)
        return x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x

    return integers


def layers(draw, shapes=SHAPES):
    """Each one's input, weight, stride and padding."""
    for images, inputs, outputs, *size, side, stride, padding in [
        *shapes,
        *LARGE * draw(1).is_cuda,
    ]:
        yield draw(images, inputs, *size), draw(outputs, inputs, side, side), stride, padding


def product(x, weight, *geometry, bias=None):
    bias = None if bias is None else bias.double()
    return F.conv2d(x.double(), weight.double(), bias, *geometry).round().to(x.dtype)


def gradient(dy, x, weight, *geometry):
    dx = torch.nn.grad.conv2d_input(x.shape, weight.double(), dy.double(), *geometry)
    return dx.round().to(x.dtype)


def bits(open_):
    rows = open_.permute(0, 2, 3, 1).reshape(-1, 8).int()
    return (rows << torch.arange(8, device=rows.device)).sum(1).to(torch.uint8)


def assert_sums(sums, *terms):
    expected = torch.stack([term.double().sum((0, 2, 3)) for term in terms])
    torch.testing.assert_close(sums.sum(0), expected, rtol=1e-6, atol=0)


def test_the_result_and_its_moments_are_exact(draw):
    for x, weight, *geometry in layers(draw):
        y, sums = wide.convolve(x, weight, *geometry, moments=True)
        assert torch.equal(y, product(x, weight, *geometry))
        assert_sums(sums, y, y.double() ** 2)


def test_a_bias_brings_a_relu_that_lets_nan_through(draw):
    for x, weight, *geometry in layers(draw, SHAPES[2:3]):
        bias = draw(len(weight))
        expected = product(x, weight, *geometry, bias=bias)
        addend = draw(*expected.shape)
        addend[0, 0, 0, 0] = float("nan")
        y, _ = wide.convolve(x, weight, *geometry, bias=bias, addend=addend)
        torch.testing.assert_close(y, (expected + addend).relu(), rtol=0, atol=0, equal_nan=True)


def test_the_inputs_gradient_and_its_norms_sums_are_exact(draw):
    for x, weight, *geometry in layers(draw):
        dy, addend = draw(*product(x, weight, *geometry).shape), draw(*x.shape)
        open_, affine = draw(*x.shape) > 0, draw(4, x.shape[1]).float()
        expected = (gradient(dy, x, weight, *geometry) + addend) * open_
        fields = {"behind": x, "mask": bits(open_), "affine": affine}
        dx, sums = wide.input_gradient(dy, x, weight, *geometry, addend, **fields)
        assert dx is addend and torch.equal(dx, expected)
        assert_sums(sums, dx, dx * (x - affine[2].view(-1, 1, 1)))


def test_a_relus_result_masks_the_gradient(draw):
    for x, weight, *geometry in layers(draw, SHAPES[2:3]):
        dy = draw(*product(x, weight, *geometry).shape)
        dx, _ = wide.input_gradient(dy, x, weight, *geometry, behind=x)
        assert torch.equal(dx, gradient(dy, x, weight, *geometry) * (x > 0))


def test_an_input_is_finished_and_stored_once(draw):
    images = 333 if draw(1).is_cuda else 2
    x, second, table = draw(images, 328, 9, 11), draw(images, 328, 9, 11), draw(5, 328).float()
    rows, weight = table.view(5, -1, 1, 1), draw(136, 328, 1, 1)
    finished, mask = torch.full_like(x, torch.nan), bits(x > 0)
    fields = {"second": second, "finished": finished}
    y, _ = wide.convolve(x, weight, 1, 0, True, x_affine=table, finished_mask=mask, **fields)
    assert torch.equal(finished.float(), (rows[0] * x + rows[1] + second).relu())
    assert torch.equal(mask, bits(finished > 0)) and torch.equal(y, product(finished, weight))
    fields |= {"behind": y, "mask": bits(y > 0), "affine": draw(4, 136).float(), "dx_terms": table}
    weight = draw(328, 136, 1, 1)
    dx, _ = wide.input_gradient(x, y, weight, 1, 0, **fields)
    assert torch.equal(finished.float(), rows[4] * x + rows[2] * second + rows[3])
    assert torch.equal(dx, gradient(finished, y, weight) * (y > 0))


def test_the_variance_survives_a_mean_of_a_thousand_deviations(device):
    x = 256 + 2.0 * (torch.rand(4, 8, 6, 59, device=device) < 0.016)
    identity = torch.eye(8, device=device).view(8, 8, 1, 1)
    sums = wide.convolve(x.bfloat16(), identity.bfloat16(), 1, 0, moments=True)[1]
    mean, square = sums.sum(0) / x[:, 0].numel()
    assert harness.relative_error(square - mean**2, x.double().var((0, 2, 3), correction=0)) < 1e-6
