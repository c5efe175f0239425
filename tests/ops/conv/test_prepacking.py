"""Packing a network's weights at once gives the bits of packing them one by one."""

import pytest
import torch
from torch import nn

from zoo import accelerate
from zoo.models.resnet import Bottleneck
from zoo.ops.conv import packing, prepacking
from zoo.ops.conv.packing import Filters
from zoo.ops.conv.patches import Patches
from zoo.ops.conv.prepacking import Stack, packed_at_once, prepacked
from zoo.ops.image.layout import padded

# The weights' shapes, their groups, and those of the shuffle.
STACKS = [
    ([(24, 16, 3, 3)], 1, 1),
    ([(58, 58, 1, 1)], 1, 1),
    ([(8, 24, 1, 1), (16, 24, 1, 1), (5, 24, 1, 1)], 1, 1),
    ([(36, 20, 1, 1)], 3, 20),
    ([(7, 12, 1, 5)], 1, 3),
]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_more_weights_than_one_launch_carries(kernel_device, dtype, layout):
    def draw(shape):
        return torch.randn(shape, device=kernel_device).contiguous(memory_format=layout)

    stacks = [Stack(tuple(map(draw, shapes)), *rest) for shapes, *rest in STACKS * 9]
    mixed = torch.autocast(kernel_device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)
    with mixed, packed_at_once(stacks):
        together = [prepacked(stack, dtype).weight for stack in stacks]
    for stack, actual in zip(stacks, together, strict=True):
        filters = Filters(stack.weights, groups=stack.groups, shuffle=stack.shuffle)
        alone = packing.pack(
            stack.weights, filters.layout(padded(filters.inputs), Patches()), actual
        ).weight
        assert alone is not actual and torch.equal(alone, actual)


def test_a_weight_that_is_used_twice_is_packed_once(emulated, monkeypatch):
    stack, launches = Stack([torch.randn(8, 8, 1, 1)], 1, 1), []
    monkeypatch.setattr(prepacking, "_kernel", lambda _, **fields: launches.append(fields["count"]))
    with packed_at_once([stack, stack]):
        assert launches == [1]


def test_a_plan_packs_once_and_sees_changed_weights(kernel_device, monkeypatch):
    plain = nn.Sequential(Bottleneck(8, 8, 1), Bottleneck(32, 8, 1)).to(kernel_device)
    model, x = accelerate(plain, replay=False), torch.randn(2, 8, 4, 4, device=kernel_device)
    before = model(x)
    plain[1].conv2.weight.data.neg_()
    with monkeypatch.context() as patches:
        patches.setattr(prepacking, "_pack", lambda _: {})
        expected = model(x)
    monkeypatch.setattr(packing, "_pack", None)
    assert torch.equal(model(x), expected) and not torch.equal(before, expected)
