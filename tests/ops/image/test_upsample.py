"""Upsampling reads the pixels that torch reads, and its backward pass is its transpose."""

import random

import pytest
import torch
import torch.nn.functional as F

from zoo.ops.image.pending import Pending
from zoo.ops.image.upsample import Interpolation, upsample

RULES = [("nearest", None), ("nearest-exact", None), ("bilinear", False), ("bilinear", True)]


@pytest.mark.parametrize(("mode", "align_corners"), RULES)
def test_any_size_and_factor(mode, align_corners, kernel_device):
    draw = random.Random(0)
    for _ in range(60):
        sides = draw.randint(4, 40), draw.randint(1, 3)
        # Torch's CPU and CUDA kernels differ where another factor keeps or doubles the size.
        factor = draw.choice([0.3, 0.5, 0.75, 1.3, 1.5, 5 / 3, 2, 2.6, 3, 7.1, 9])
        size = draw.randint(1, 100), draw.randint(1, 9)
        by_factor = Interpolation(None, (factor, 3), mode, align_corners, draw.random() < 0.3)
        how = draw.choice([by_factor, Interpolation(size, None, mode, align_corners)])
        x = torch.randn(1, 8, *sides, device=kernel_device, requires_grad=True)
        y, expected = upsample(Pending(x, 8), how), F.interpolate(x, *how)
        torch.testing.assert_close(y, expected, rtol=0, atol=5e-5 * (mode == "bilinear"))
        dy, other = torch.randn_like(y), torch.randn_like(x)
        (dx,) = torch.autograd.grad(y, x, dy)
        products = (dx * other).sum(), (dy * F.interpolate(other, *how)).sum()
        torch.testing.assert_close(*products, rtol=1e-4, atol=2e-3)


def test_bad_arguments_are_refused(kernel_device):
    x = Pending(torch.ones(1, 8, 2, 2, device=kernel_device), 8)
    with pytest.raises(ValueError, match="not 'bicubic'"):
        upsample(x, Interpolation(4, mode="bicubic"))
    with pytest.raises(ValueError, match="addend must have the shape"):
        upsample(x, Interpolation(4), x)
