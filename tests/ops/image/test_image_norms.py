"""GroupNorm, InstanceNorm and LayerNorm on inputs that are hard for them."""

import pytest
import torch
import torch.nn.functional as F

from zoo.ops.checks.harness import relative_error
from zoo.ops.image.activation import Activation
from zoo.ops.image.image_norm import Shortcut, image_norm
from zoo.ops.image.image_statistics import ImageNorm, Statistic
from zoo.ops.image.layer_norm import layer_norm


def grouped(groups):
    def ours(x):
        norm = ImageNorm(x.shape[1], Statistic.MOMENTS, groups=groups)
        return image_norm(x, norm, Activation.NONE, None, [x.dtype])[0]

    return ours, lambda x: F.group_norm(x, groups)


NORMS = {
    "group": grouped(4),
    "instance": (grouped(24)[0], F.instance_norm),
    "layer": (
        lambda x: layer_norm(x, 24, None, None, 1e-5, [x.dtype])[0],
        lambda x: F.layer_norm(x.permute(0, 2, 3, 1), (24,)).permute(0, 3, 1, 2),
    ),
}
every_norm = pytest.mark.parametrize(("ours", "theirs"), NORMS.values(), ids=NORMS)


@every_norm
def test_a_mean_of_1000_deviations_costs_no_more_than_in_torch(ours, theirs, kernel_device):
    x = (torch.randn(2, 24, 23, 29) + 1000).to(kernel_device)
    upstream = torch.randn_like(x)

    def observe(norm, x):
        y = norm(x.requires_grad_())
        return y.detach(), *torch.autograd.grad(y, x, upstream.to(y.dtype))

    results = zip(observe(ours, x), observe(theirs, x), observe(theirs, x.double()), strict=True)
    for actual, plain, exact in results:
        assert relative_error(actual, exact) <= 2 * relative_error(plain, exact) + 1e-6
        # A fault in the variance scales all values alike, and rounding does not.
        assert abs(actual.double().std() / exact.std() - 1) < 1e-5


@every_norm
def test_nan_spoils_just_what_it_spoils_in_torch(ours, theirs, kernel_device):
    x = torch.randn(2, 24, 3, 5, device=kernel_device)
    x[1, 7, 1, 1] = float("nan")
    assert torch.equal(ours(x).isnan(), theirs(x).isnan())


def test_float16_does_not_overflow_on_the_way(kernel_device):
    x = torch.full((1, 8, 2, 2), 250.0, dtype=torch.float16, device=kernel_device)
    scale = ImageNorm(8, Statistic.NONE, torch.full((8,), 300.0, device=kernel_device))
    (y,) = image_norm(x, scale, Activation.NONE, Shortcut(x * -240), [x.dtype])
    assert (y == 15000).all()


def test_a_dead_channel_gives_the_response_norm_a_finite_gradient(kernel_device):
    x = torch.randn(2, 8, 3, 3, device=kernel_device)
    x[0, 2], x[1] = 0, 0
    norm = ImageNorm(8, Statistic.RESPONSE, torch.rand(8, device=kernel_device), eps=1e-6)
    (y,) = image_norm(x.requires_grad_(), norm, Activation.NONE, None, [x.dtype])
    ours, plain = (torch.autograd.grad(each.sum(), x) for each in (y, norm.reference(x)))
    torch.testing.assert_close(ours, plain)


def test_layer_norm_refuses_rows_that_no_block_spans():
    with pytest.raises(ValueError, match="up to 2048 channels"):
        layer_norm(torch.empty(1, 2056, 1, 1), 2056, None, None, 1e-5, [torch.float32])
