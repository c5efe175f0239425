"""People cut models apart, replace layers and add hooks. None of it may go wrong quietly."""

import pytest
import torch
from torch import nn

from zoo import accelerate
from zoo.errors import UserError
from zoo.layers import ShuffleNetUnit, freeze_bn
from zoo.layers.conv import ConvReLU
from zoo.layers.inception import Inception
from zoo.models import build_model
from zoo.ops import kernels


@pytest.mark.parametrize("name", ["resnet18", "shufflenet", "shufflenet_v2"])
def test_the_children_in_a_row_are_the_backbone(name):
    model = build_model(name, 5).eval()
    *backbone, head = model.children()
    x = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(head(nn.Sequential(*backbone)(x).flatten(1)), model(x))


@pytest.mark.parametrize(
    "pool", [nn.Identity(), nn.AvgPool2d(3, 2, 1), nn.MaxPool2d(3, 2, 1, 2)], ids=str
)
def test_a_replaced_pool_is_used(pool):
    model = build_model("resnet18", 5).eval()
    model.maxpool = pool
    *backbone, head = model.children()
    x = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(model(x), head(nn.Sequential(*backbone)(x).flatten(1)))


@pytest.mark.parametrize("name", ["resnet18", "shufflenet", "shufflenet_v2"])
def test_replaced_relus_are_used(name):
    model, x = build_model(name, 5).eval(), torch.randn(2, 3, 16, 16)
    for path in [path for path, module in model.named_modules() if isinstance(module, nn.ReLU)]:
        before = model(x)
        model.set_submodule(path, nn.LeakyReLU(0.5))
        assert not torch.equal(model(x), before), path


def test_images_must_have_the_first_convolutions_channels():
    model = build_model("resnet18", 5)
    with pytest.raises(UserError, match=r"\(N, 3, H, W\)"):
        model(torch.randn(2, 8, 32, 32))
    model.conv1 = nn.Conv2d(1, 64, 7, 2, 3, bias=False)
    assert model(torch.randn(2, 1, 32, 32)).shape == (2, 5)


def block():
    return accelerate(Inception(16, 8, (8, 16), (16, 8), 8, pool=nn.MaxPool2d(3, 1, 1), eps=1e-3))


@pytest.mark.parametrize(
    ("make", "path", "conv"),
    [
        (block, "branch1.conv", nn.Conv2d(16, 8, 3, padding=1, bias=False)),
        (block, "branch1.conv", nn.Conv2d(16, 8, 1, groups=2, bias=False)),
        (
            lambda: ShuffleNetUnit(16, 32, 2),
            "conv2",
            nn.Conv2d(8, 8, 5, 1, 2, groups=8, bias=False),
        ),
    ],
)
def test_a_replaced_convolution_is_obeyed(make, path, conv, kernel_device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    module = make()
    module.set_submodule(path, conv)
    x = torch.rand(2, 16, 5, 5, device=kernel_device)
    actual = module.to(kernel_device)(x)
    with kernels("reference"):
        torch.testing.assert_close(actual, module(x), rtol=1e-3, atol=1e-4)


def test_mismatched_modules_are_errors(kernel_device):
    x = torch.randn(2, 8, 3, 3, device=kernel_device)
    layer = accelerate(ConvReLU(8, 8, 1, eps=1e-5)).to(kernel_device).eval()
    with pytest.raises(RuntimeError, match=r"(?i)double"):
        layer.double()(x)
    layer.conv = nn.Conv2d(8, 256, 1, bias=False, device=kernel_device)
    with pytest.raises(RuntimeError, match="256"):
        layer.float()(x)


@pytest.mark.parametrize("path", ["branch4.0", "branch1.conv", "branch2.1.bn"])
def test_a_backward_hook_fires_and_may_keep_its_gradient(path, kernel_device):
    module, kept = block().to(kernel_device), []
    hooked = module.get_submodule(path)
    hooked.register_full_backward_hook(lambda _, dx, dy: kept.extend([dx[0], dx[0].clone()]))
    x = torch.rand(2, 16, 5, 5, device=kernel_device).bfloat16()
    with torch.autocast(kernel_device.type, torch.bfloat16):
        y = module(x.contiguous(memory_format=torch.channels_last).requires_grad_())
    y.square().sum().backward()
    assert torch.equal(*kept)


@pytest.mark.parametrize(("mean", "expected"), [(200, 15000.0), (240, 3000.0)])
def test_a_frozen_norm_in_fp16_is_right(mean, expected, kernel_device):
    layer = freeze_bn(accelerate(ConvReLU(8, 8, 1, eps=1e-12))).to(kernel_device)
    nn.init.dirac_(layer.conv.weight)
    layer.bn.weight.fill_(300)
    layer.bn.running_mean.fill_(mean)
    with torch.autocast(kernel_device.type, torch.float16):
        y = layer(torch.full((2, 8, 4, 4), 250.0, device=kernel_device))
    torch.testing.assert_close(y, torch.full_like(y, expected))
