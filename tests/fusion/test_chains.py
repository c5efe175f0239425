"""The chains treat their layers as the layers would treat themselves."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from tests.fusion.plain import block, program, steps_of
from zoo import accelerate
from zoo.fusion.chain import Chain
from zoo.fusion.fusions import pool
from zoo.fusion.planner import AsWritten
from zoo.layers import ShuffleNetUnit, conv, freeze_bn
from zoo.layers.inception import Inception
from zoo.models.resnet import Bottleneck
from zoo.ops import kernels
from zoo.ops.conv.linear import linear

close = lambda a, b: torch.testing.assert_close(a, b, rtol=1e-3, atol=1e-4)  # noqa: E731


@pytest.fixture(autouse=True)
def no_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def conv_relu(*args, **options):
    return accelerate(conv.ConvReLU(*args, **options))


def assert_follows_reference(module, x, steps=2):
    """Outputs, gradients and state agree with those of a copy whose modules are called plainly."""
    plain = copy.deepcopy(accelerate(module))
    for step in range(steps):
        inputs = [(x + step).requires_grad_() for _ in range(2)]
        actual = module(inputs[0])
        with kernels("reference"):
            expected = plain(inputs[1])
        close(actual, expected)
        for y in (actual, expected):
            y.square().mean().backward()
        close(inputs[0].grad, inputs[1].grad)
    close(module.state_dict(), plain.state_dict())
    close([p.grad for p in module.parameters()], [p.grad for p in plain.parameters()])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"momentum": None},
        {"momentum": 0.5, "eps": 0.1},
        {"affine": False},
        {"track_running_stats": False},
    ],
    ids=str,
)
def test_batch_norm_options(options, training, kernel_device):
    layer = conv_relu(8, 16, 3, eps=1e-5)
    layer.bn = nn.BatchNorm2d(16, **options)
    x = torch.randn(3, 8, 5, 5, device=kernel_device)
    assert_follows_reference(layer.to(kernel_device).train(training), x, steps=3)


def test_merged_norms_each_keep_their_own_mode(kernel_device):
    block = Inception(16, 8, (8, 16), (16, 8), 8, pool=nn.MaxPool2d(3, 1, 1), eps=1e-3)
    block.branch1.bn.eval()
    block.branch2[0].bn.momentum = 0.7
    freeze_bn(block.branch3[0])
    block.branch4[1].bn.weight.requires_grad_(False)
    assert_follows_reference(block.to(kernel_device), torch.rand(3, 16, 5, 5, device=kernel_device))


@pytest.mark.parametrize("make", [lambda: ShuffleNetUnit(24, 36), lambda: Bottleneck(16, 4, 1)])
def test_sync_batchnorm_keeps_the_activations(make, kernel_device):
    module = accelerate(make()).to(kernel_device).eval()
    x = torch.randn(2, module.conv1.in_channels, 5, 5, device=kernel_device)
    expected = module(x)
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(module)
    assert type(converted.bn1) is nn.SyncBatchNorm
    close(converted(x), expected)
    assert_follows_reference(converted, x)


def test_hooks_fire_so_pruning_works(kernel_device):
    layer = conv_relu(8, 8, 1, eps=1e-5).to(kernel_device)
    prune.l1_unstructured(layer.conv, "weight", amount=0.5)
    for _ in range(2):
        layer(torch.randn(2, 8, 3, 3, device=kernel_device)).square().sum().backward()
    assert torch.equal(layer.conv.weight_orig.grad != 0, layer.conv.weight_mask.bool())


@pytest.mark.parametrize("frozen", [False, True])
def test_a_shared_input_leaves_the_callers_gradient_alone(frozen, kernel_device):
    block = accelerate(Bottleneck(32, 8, 1)).to(kernel_device)
    block = freeze_bn(block) if frozen else block
    x = torch.randn(2, 32, 4, 4, device=kernel_device).bfloat16()
    x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
    with torch.autocast(kernel_device.type, torch.bfloat16):
        y = block(x)
    upstream = torch.randn_like(y)
    kept = upstream.clone()
    first, second = (torch.autograd.grad(y, x, upstream, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(upstream, kept)
    assert torch.equal(first, second)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_nan_gets_through_a_folded_norm(size, dtype, kernel_device):
    layer = freeze_bn(conv_relu(64, 64, size, eps=1e-5)).to(kernel_device, dtype)
    x = torch.randn(8, 64, 14, 14, device=kernel_device, dtype=dtype)
    x[1, 2, 3, 4] = float("nan")
    assert layer(x)[1, :, 3, 4].isnan().all()


class OwnFrozenNorm(nn.Module):
    """`spelling` gives the scale and shift from the weight, bias, mean and variance."""

    def __init__(self, spelling):
        super().__init__()
        self.spelling = spelling
        for name in "wbmv":
            self.register_buffer(name, torch.rand(12) + 0.5)

    def forward(self, x):
        scale, shift = self.spelling(self.w, self.b, self.m, self.v)
        return shift[:, None, None] + scale.view(1, -1, 1, 1) * x


@pytest.mark.parametrize(
    ("spelling", "launches"),
    [
        (lambda w, b, m, v: (s := w * (v + 1e-3).rsqrt(), b - m * s), False),
        (lambda w, b, m, v: (s := w / (v + 1e-3).sqrt(), b - m * s), True),
        (lambda w, b, m, v: (w * (v + 1e-3).rsqrt(), b - m * w), True),
    ],
)
def test_a_frozen_norm_is_known_by_what_it_computes(spelling, launches, kernel_device):
    model = nn.Sequential(nn.Conv2d(8, 12, 3), OwnFrozenNorm(spelling), nn.ReLU())
    assert_follows_reference(model.to(kernel_device), torch.randn(2, 8, 5, 5, device=kernel_device))
    steps = steps_of(program(model))
    assert [len(step.covers) for step in steps if step.name] == [3]
    assert any(isinstance(step, AsWritten) for step in steps) == launches


def test_new_weights_take_effect_after_inference(kernel_device):
    layer, donor = (conv_relu(8, 8, 1, eps=0.01).to(kernel_device) for _ in range(2))
    x = torch.randn(2, 8, 3, 3, device=kernel_device)
    donor(x)
    freeze_bn(layer)
    with torch.inference_mode():
        layer(x)
    layer.load_state_dict(donor.state_dict())
    close(layer(x), donor.eval()(x))
    assert_follows_reference(layer, x)


@pytest.mark.parametrize(("training", "batches"), [(False, [3, 2]), (True, [5])])
def test_a_large_batch_is_halved_unless_it_gives_statistics(
    training, batches, kernel_device, monkeypatch
):
    stem = nn.Sequential(conv_relu(3, 16, 3, eps=1e-5), nn.MaxPool2d(2))
    stem = accelerate(stem).to(kernel_device, memory_format=torch.channels_last).train(training)
    x, seen, start = torch.randn(5, 3, 8, 8, device=kernel_device), [], Chain.start
    monkeypatch.setattr(pool, "_HALVE_FROM", x.numel())
    monkeypatch.setattr(Chain, "start", lambda c, v: seen.append(len(c.read(v).x)) or start(c, v))
    with torch.no_grad():
        actual = stem(x)
        with kernels("reference"):
            close(actual, stem(x))
    assert seen == batches
    assert actual.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("form", ["train", "eval", "frozen", 1.0, None])
@pytest.mark.parametrize("groups", [1, 12])
def test_a_bias_before_a_norm(groups, form, affine, kernel_device):
    momentum = 0.3 if isinstance(form, str) else form
    norm = nn.BatchNorm2d(12, momentum=momentum, affine=affine)
    block = nn.Sequential(nn.Conv2d(12, 12, 3, padding=1, groups=groups), norm, nn.ReLU())
    nn.init.normal_(block[0].bias)
    block(torch.randn(4, 12, 5, 5))
    block = (freeze_bn(block) if form == "frozen" else block).train(form != "eval")
    x = torch.randn(3, 12, 5, 5, device=kernel_device)
    assert_follows_reference(block.to(kernel_device), x)


def test_linear_keeps_its_gradients_in_float32(kernel_device):
    layer = nn.Linear(24, 16).to(kernel_device)
    x = torch.randn(40, 24, device=kernel_device).bfloat16().requires_grad_()
    with torch.autocast(kernel_device.type, torch.bfloat16):
        y = linear(x, layer.weight, layer.bias)
        expected = nn.functional.linear(x, layer.weight, layer.bias)
    upstream = torch.randn_like(y)
    dx, dweight, dbias = torch.autograd.grad(y, [x, *layer.parameters()], upstream)
    close((y, dx), (expected, *torch.autograd.grad(expected, x, upstream)))
    close(dbias, upstream.double().sum(0).float())
    close(dweight, (upstream.double().T @ x.double()).float())


class Heads(nn.Module):
    """A 1×1 convolution reads the stem first, and the loss leaves its result out."""

    def __init__(self):
        super().__init__()
        self.stem, self.unused, self.main = block(8, 16), block(16, 8, 1), block(16, 8)

    def forward(self, x):
        x = self.stem(x)
        return self.unused(x), self.main(x)


@pytest.mark.parametrize("frozen", [False, True], ids=["training", "frozen"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_branch_outside_the_loss_gets_no_gradient(device, dtype, frozen):
    model = accelerate(Heads(), replay=False).to(device)
    model, x = freeze_bn(model) if frozen else model, torch.randn(2, 8, 4, 4, device=device)

    def stem_gradient(weight_of_unused):
        model.zero_grad()
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            unused, y = model(x)
        loss = y.float().square().sum()
        (loss if weight_of_unused is None else loss + weight_of_unused * unused.sum()).backward()
        return model.stem[0].weight.grad

    expected = stem_gradient(0.0)
    torch.testing.assert_close(stem_gradient(None), expected, rtol=1e-3, atol=1e-3)
    assert all(parameter.grad is None for parameter in model.unused.parameters())
