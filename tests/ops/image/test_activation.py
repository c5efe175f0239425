"""Every activation in every kernel that applies it: NaN gets through, and the kinks are torch's."""

import pytest
import torch

from zoo import ops
from zoo.ops.conv.depthwise import depthwise
from zoo.ops.image import activation as activation_table
from zoo.ops.image import max_pool
from zoo.ops.image.activation import Activation
from zoo.ops.image.excite import Excitation, Gate, squeeze_excite
from zoo.ops.image.norm_act import norm_act, settle
from zoo.ops.image.pending import Norm, Pending
from zoo.ops.image.window import make_window


def filters(x, size):
    return x.new_full((8, 1, size, size), 1 / 32, dtype=torch.promote_types(x.dtype, torch.float32))


def excitation(x, kind, gate):
    weight = filters(x, 1).expand(8, 8, 1, 1).contiguous()
    return Excitation(weight, None, weight, None, kind, gate)


READERS = {
    "settle": lambda x, kind: settle(Pending(x, 8, (), kind)),
    "sum": lambda x, kind: norm_act([Pending(x, 8)], addend=Pending(x * 0, 8), activation=kind)[0],
    "pool": lambda x, kind: max_pool.pool([Pending(x, 8, (), kind)], make_window(1, 1, 0, False)),
    "before depthwise": lambda x, kind: depthwise(Pending(x, 8, (), kind), filters(x, 5), 2),
    "after depthwise": lambda x, kind: depthwise(Pending(x, 8), filters(x, 3), 1, Norm(8), kind),
    "sigmoid": lambda x, kind: squeeze_excite(
        Pending(x, 8, (), kind), excitation(x, kind, Gate.SIGMOID)
    ),
    "hardsigmoid": lambda x, kind: squeeze_excite(
        Pending(x, 8), excitation(x, kind, Gate.HARDSIGMOID)
    ),
}
every_reader = pytest.mark.parametrize("read", READERS.values(), ids=READERS)
every_kind = pytest.mark.parametrize("kind", Activation, ids=lambda kind: kind.name)


@every_reader
@every_kind
def test_nan_gets_through(read, kind, kernel_device):
    x = torch.randn(2, 8, 6, 9, device=kernel_device).half()
    x[1, 3, 1, 1] = float("nan")
    with ops.kernels("reference"):
        expected = read(x.cpu().double(), kind).isnan()
    assert expected.any()
    assert torch.equal(read(x, kind).isnan().cpu(), expected)


@every_reader
@every_kind
def test_kinks_and_far_tails(read, kind, kernel_device):
    points = torch.tensor([-1e4, -100, -6, -3, 0, 3, 6, 100, 1e4])
    x = points.expand(1, 8, 2, 9).to(kernel_device).clone().requires_grad_()
    wide = x.detach().cpu().double().requires_grad_()
    y = read(x, kind)
    with ops.kernels("reference"):
        expected = read(wide, kind)
    y.sum().backward(), expected.sum().backward()
    for ours, exact in ((y, expected), (x.grad, wide.grad)):
        torch.testing.assert_close(ours.cpu(), exact.float(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", [Activation.SILU, Activation.HARDSWISH])
def test_a_smooth_activation_keeps_only_its_raw_input(kind, kernel_device):
    x = torch.randn(16, 8, 16, 16, device=kernel_device, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes), lambda _: None):
        settle(Pending(x, 8, (Norm(8, training=True),), kind))
    assert x.nbytes <= sum(saved) <= x.nbytes + 256


def test_the_enumeration_is_the_kernels_table():
    assert [(each.name, each.value) for each in Activation] == [*activation_table._CODES.items()]
    assert [each.name for each in Activation if each.masked] == ["NONE", "RELU", "RELU6"]


@every_kind
def test_values_and_slopes_are_as_good_as_float32(kind, kernel_device):
    x = torch.linspace(-8, 8, 1600).view(1, 8, 1, 200).to(kernel_device).requires_grad_()
    wide = x.detach().cpu().double().requires_grad_()
    y, expected = settle(Pending(x, 8, (), kind)), kind.reference(wide)
    y.sum().backward(), expected.sum().backward()
    for ours, exact in ((y, expected), (x.grad, wide.grad)):
        torch.testing.assert_close(ours.cpu().double(), exact, rtol=5e-7, atol=1e-6)


@pytest.mark.parametrize("code", [Activation.SILU.value, len(Activation)])
def test_an_activation_that_a_kernel_lacks_is_an_error(code):
    with pytest.raises(ValueError, match="max_pool has no activation"):
        max_pool._forward(torch.float32, activations=[0, code])
