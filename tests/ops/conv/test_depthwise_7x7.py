"""However the batch's lines are cut into ranges, each is stored and summed once."""

import pytest
import torch
import torch.nn.functional as F

from zoo.ops.conv import depthwise_7x7 as op
from zoo.ops.image.pending import Pending


@pytest.mark.parametrize("height", [1, 3, 4, 11])
def test_ranges_may_end_anywhere(height, kernel_device, monkeypatch):
    # Small whole numbers, whose sums are exact in any order.
    shapes = [(3, 8, height, 9), (8, 1, 7, 7), (8,), (3, 8, height, 9)]
    *inputs, dy = [torch.randint(-4, 5, shape).double().requires_grad_() for shape in shapes]
    y = F.conv2d(*inputs, padding=3, groups=8)
    expected = [each.float() for each in (y, *torch.autograd.grad(y, inputs, dy))]
    *inputs, dy = [each.to(kernel_device, torch.float32) for each in (*inputs, dy)]
    geometry = op._geometry(inputs[0])
    for lines in range(1, height + 3):
        cuts = {"lines": lines, "ranges": 4 * (3 * height // lines // 4 + 1)}
        monkeypatch.setattr(op, "_geometry", lambda _, cuts=cuts: geometry | cuts)
        y = op.depthwise_7x7(Pending(inputs[0], 8), *inputs[1:]).x
        actual = [y, *torch.autograd.grad(y, inputs, dy)]
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)
