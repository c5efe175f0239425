"""Squeeze-and-excite, stochastic depth and dense blocks, in torchvision's and timm's spellings."""

from collections import Counter

import pytest
import timm
import torch
import torchvision
from timm.layers import DropPath, SEModule
from torch import nn
from torchvision.models.densenet import _DenseBlock
from torchvision.models.efficientnet import MBConv, MBConvConfig
from torchvision.ops import SqueezeExcitation, StochasticDepth

from tests.fusion.plain import assert_as_plain, block, program, steps_of
from tests.fusion.test_plans import left_to_torch, program_of, traced
from zoo import accelerate
from zoo.layers.inception import Inception
from zoo.ops.image import norm_act


@pytest.mark.parametrize(
    ("build", "excitations", "concatenations"),
    [
        (torchvision.models.mobilenet_v2, 0, 0),
        (torchvision.models.mobilenet_v3_large, 8, 0),
        (torchvision.models.efficientnet_b0, 16, 0),
        (torchvision.models.densenet121, 0, 62),
        (lambda: timm.create_model("mobilenetv3_large_100"), 8, 0),
        (lambda: timm.create_model("efficientnet_b0", drop_path_rate=0.2), 16, 0),
        (lambda: timm.create_model("densenet121"), 0, 62),
    ],
)
def test_only_the_head_is_left_to_torch(build, excitations, concatenations):
    found = program_of(build, training=False)
    counts = Counter(step.name for step in steps_of(found))
    assert (counts["squeeze-and-excite"], counts["dense block"]) == (excitations, concatenations)
    assert left_to_torch(found) <= {"flatten", "linear", "dropout", "hardswish"}
    assert len(found.regions) == 1


class Residual(nn.Module):
    def __init__(self, *layers, after=None):
        super().__init__()
        self.branch, self.after = nn.Sequential(*layers), after or nn.Identity()

    def forward(self, x):
        return x + self.after(self.branch(x))


class Raced(Residual):
    """Another random number is drawn between the stochastic depth and the sum."""

    def forward(self, x):
        return self.after(self.branch(x)) + x * torch.rand(16, 1, 1, device=x.device)


class Tapped(nn.Module):
    """The excited value has another reader."""

    def __init__(self):
        super().__init__()
        self.excite = SEModule(16, rd_channels=4, gate_layer="hard_sigmoid")

    def forward(self, x):
        return self.excite(x), x


class Middle(nn.Module):
    """A merged 1×1 convolution writes into a concatenation, which is then changed in place."""

    def __init__(self):
        super().__init__()
        self.a, self.b = (nn.Sequential(nn.Conv2d(16, 8, 1), nn.ReLU()) for _ in range(2))
        self.c = block(8, 16)

    def forward(self, x):
        return torch.cat([self.c(self.a(x)), self.b(x), x], 1).mul_(2)


BLOCKS = {
    "mbconv": lambda: MBConv(MBConvConfig(3, 5, 1, 16, 16, 1), 0.5, nn.BatchNorm2d),
    "mbconv strided": lambda: MBConv(MBConvConfig(3, 3, 2, 16, 24, 1), 0.5, nn.BatchNorm2d),
    "excited after a sum": lambda: nn.Sequential(Residual(block(16, 16)), SqueezeExcitation(16, 4)),
    "excited and read": Tapped,
    "drop path": lambda: Residual(block(16, 16), after=DropPath(0.5, scale_by_keep=False)),
    "drop batch": lambda: Residual(block(16, 16), after=StochasticDepth(0.3, "batch")),
    "drop broadcast": lambda: Residual(block(16, 16), nn.AdaptiveAvgPool2d(1), after=DropPath(0.5)),
    "drop then draw": lambda: Raced(block(16, 16), after=DropPath(0.5)),
    "dense": lambda: nn.Sequential(_DenseBlock(5, 16, 2, 8, 0), nn.BatchNorm2d(56), nn.ReLU()),
    "inception": lambda: Inception(16, 8, (8, 16), (8, 8), 8, pool=nn.MaxPool2d(3, 1, 1), eps=1e-3),
    "placed in the middle": Middle,
    "depthwise 7x7": lambda: Residual(nn.Conv2d(16, 16, 7, 1, 3, groups=16), block(16, 16, 1)),
    "dilated": lambda: nn.Sequential(
        nn.Conv2d(16, 16, 3, padding="same", dilation=3, groups=16),
        nn.BatchNorm2d(16),
        block(16, 8, 1, dilation=3),
    ),
    "dense ragged": lambda: _DenseBlock(4, 16, 2, 6, 0),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_is_as_written(name, device):
    model = accelerate(nn.Sequential(block(3, 16), BLOCKS[name]()), replay=False).to(device)
    x = torch.randn(6, 3, 6, 5, device=device)
    assert_as_plain(model, x)
    assert program(model).regions
    with torch.set_grad_enabled(len(name) % 2 == 0):
        assert_as_plain(model.eval(), x)


@pytest.mark.parametrize("name", ["mbconv", "drop path"])
def test_stochastic_depth_is_part_of_its_sum(name):
    (summed,) = [s for s in steps_of(traced(BLOCKS[name](), 16)) if s.name == "residual sum"]
    assert summed.keep is not None and summed.chains[0].norm is not None


@pytest.mark.parametrize("name", ["depthwise 7x7", "dilated"])
def test_nothing_of_a_block_is_left_to_torch(name):
    assert not left_to_torch(traced(BLOCKS[name](), 16))


def test_a_depthwise_7x7_adds_the_gradient_of_the_shortcut():
    found = traced(nn.Sequential(block(3, 16), BLOCKS["depthwise 7x7"]()), 3)
    chains = [chain for step in steps_of(found) for chain in step.chains]
    assert [chain.shares for chain in chains if chain.depthwise] == [True]


def test_a_merged_branch_is_not_copied_into_its_concatenation(device, monkeypatch):
    model, read = accelerate(BLOCKS["inception"](), replay=False).to(device), []
    monkeypatch.setattr(norm_act, "forward_kernel", lambda _, x, **__: read.append(x))
    model(torch.randn(2, 16, 4, 4, device=device))
    assert [len(part) for part in read[-1]] == [0, 2, 2, 2]


def test_a_dense_block_can_be_differentiated_twice(device):
    model = accelerate(BLOCKS["dense"](), replay=False).to(device)
    x = torch.randn(2, 16, 4, 4, device=device, requires_grad=True)
    loss = model(x).square().sum()
    first, second = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
