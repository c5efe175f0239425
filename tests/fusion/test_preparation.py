"""A plan folds and packs its weights in a few launches, to the bits of doing so layer by layer."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from zoo import accelerate
from zoo.fusion import preparation
from zoo.layers import ShuffleNetUnit, freeze_bn
from zoo.models.resnet import Bottleneck
from zoo.ops.conv import packing, prepacking
from zoo.ops.image import fixed_norms, norm
from zoo.ops.runtime.backend import cuda_math


def network(device):
    """With a projection, padded and grouped weights, a depthwise layer, and biases."""
    biased = nn.Conv2d(32, 20, 3, padding=1), nn.BatchNorm2d(20, eps=0.1), nn.ReLU()
    bare = nn.Conv2d(20, 24, 1), nn.ReLU()
    model = nn.Sequential(Bottleneck(8, 8, 1), *biased, *bare, ShuffleNetUnit(24, 24))
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1:
            tensor.uniform_(0.5 if name.endswith("var") else -1, 1.5)
    return model.to(device).eval()


@cuda_math(tf32=False, autotune=False, deterministic=True)
def results(model, x, autocast=None):
    learned = [each for each in model.parameters() if each.requires_grad]
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        y = model(x)
    return [y, *(torch.autograd.grad(y.sum(), learned) if y.requires_grad else ())]


def layer_by_layer(model, x, autocast=None):
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(prepacking, "_pack", lambda _: {})
        patches.setattr(fixed_norms, "_work_out", lambda _: {})
        return results(model, x, autocast)


@pytest.mark.parametrize(
    ("mode", "autocast"),
    [("eval", torch.bfloat16), ("eval", torch.float16), ("frozen", None), ("bfloat16", None)],
    ids=str,
)
def test_it_gives_the_same_bits_and_sees_every_change(kernel_device, mode, autocast, monkeypatch):
    plain, x = network(kernel_device), torch.randn(2, 8, 4, 5, device=kernel_device)
    if mode == "bfloat16":
        plain, x = plain.bfloat16().to(memory_format=torch.channels_last), x.bfloat16()
    model = accelerate(freeze_bn(plain).train() if mode == "frozen" else plain, replay=False)
    with torch.set_grad_enabled(mode == "frozen"):
        before = results(model, x, autocast)
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor.data.mul_(1.25)
        expected = layer_by_layer(model, x, autocast)
        if mode != "frozen":  # Its backward pass unpacks.
            monkeypatch.setattr(packing, "_pack", None)
        monkeypatch.setattr(norm, "_coefficients", None)
        actual = results(model, x, autocast)
    assert all(torch.equal(*pair) for pair in zip(actual, expected, strict=True))
    assert not torch.equal(actual[0], before[0])


class TrainsThenEvaluates(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8, momentum=0.9)

    def forward(self, x):
        y = self.conv(self.norm(x).relu())
        return F.batch_norm(y, self.norm.running_mean, self.norm.running_var).relu()


@torch.no_grad()
def test_statistics_that_move_during_the_call_are_read_in_their_turn(kernel_device):
    plain, x = TrainsThenEvaluates().to(kernel_device), 3 * torch.randn(2, 8, 4, 4) - 2
    model, x = accelerate(copy.deepcopy(plain), replay=False), x.to(kernel_device)
    torch.testing.assert_close(results(model, x), results(plain, x))


@torch.no_grad()
def test_with_no_gradients_the_first_layers_hold_few_packed_weights(kernel_device, monkeypatch):
    held, alive, pack = [], [], prepacking._pack

    def watched(stacks):
        alive.append(sum(weight() is not None for weight in held))
        ready = pack(stacks)
        held.extend(weakref.ref(each.weight) for each in ready.values())
        alive.append(len(ready))
        return ready

    monkeypatch.setattr(prepacking, "_pack", watched)
    monkeypatch.setattr(preparation, "_FIRST_ELEMENTS", 2 * 64)
    layers = [layer for _ in range(6) for layer in (nn.Conv2d(8, 8, 1), nn.ReLU())]
    model = accelerate(nn.Sequential(*layers).to(kernel_device), replay=False)
    model(torch.randn(1, 8, 2, 2, device=kernel_device))
    assert alive == [0, 2, 0, 4]
