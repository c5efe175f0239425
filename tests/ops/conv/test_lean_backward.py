"""The ops that rearrange the backward pass to save memory still give the right gradients."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from zoo import accelerate
from zoo.fusion import chain, planner
from zoo.fusion.fusions import residual
from zoo.models.qrnn import QRNNLanguageModel
from zoo.models.resnet import Bottleneck
from zoo.ops import kernels
from zoo.ops.checks.harness import relative_error
from zoo.ops.conv import convolution, tiles
from zoo.ops.conv.linear import linear
from zoo.ops.runtime.backend import cuda_math


def layer_inputs(device, shape=(6, 24), weight_dtype=torch.float32):
    x = torch.randn(shape, device=device)
    weight, bias = (torch.randn(s, device=device, dtype=weight_dtype) for s in [(40, 24), (40,)])
    return [tensor.requires_grad_() for tensor in (x, weight, bias)]


def assert_is_linear(function, inputs, dtype):
    with torch.autocast(inputs[0].device.type, dtype):
        y = function(*inputs)
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    expected = F.linear(*exact)
    dy = torch.randn_like(y)
    pairs = zip(
        [y, *torch.autograd.grad(y, inputs, dy)],
        [expected, *torch.autograd.grad(expected, exact, dy.double())],
        strict=True,
    )
    assert y.dtype == dtype
    for actual, wanted in pairs:
        assert actual.shape == wanted.shape
        assert relative_error(actual, wanted) < torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(6, 24), (1, 24), (5, 3, 24)], ids=str)
@pytest.mark.parametrize("wide", [True, False])
def test_linear_matches_float64(kernel_device, dtype, shape, wide):
    inputs = layer_inputs(kernel_device, shape, torch.float32 if wide else dtype)
    assert_is_linear(linear, inputs, dtype)


def test_linear_compiles_whole(kernel_device):
    torch.compiler.reset()
    backend = "inductor" if kernel_device.type == "cuda" else "aot_eager"
    compiled = torch.compile(linear, fullgraph=True, backend=backend)
    assert_is_linear(compiled, layer_inputs(kernel_device), torch.bfloat16)


def test_a_wide_language_model_is_as_exact_as_the_reference(kernel_device):
    model = QRNNLanguageModel(1101, embedding_size=12, hidden_size=350, num_layers=2)
    model.to(kernel_device).eval()
    tokens = torch.randint(1101, (6, 3), device=kernel_device)

    def gradients(mixed):
        with torch.autocast(kernel_device.type, torch.bfloat16, mixed):
            loss = model.score(tokens[:-1], tokens[1:]).losses.mean()
        return torch.autograd.grad(loss, list(model.parameters()))

    ours = gradients(True)
    with kernels("reference"):
        plain, exact = gradients(True), gradients(False)
    for actual, theirs, wanted in zip(ours, plain, exact, strict=True):
        assert relative_error(actual, wanted) < 2 * relative_error(theirs, wanted) + 2e-3


def test_a_wide_weight_gets_its_gradient_last(kernel_device):
    x, weight, bias = layer_inputs(kernel_device)
    order = []
    x.register_hook(lambda _: order.append("earlier layers"))
    weight.register_hook(lambda _: order.append("weight"))
    with torch.autocast(kernel_device.type, torch.bfloat16):
        linear(x.sin().cos(), weight, bias).sum().backward()
    assert order == ["earlier layers", "weight"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_remade_shortcut_is_not_kept_and_changes_no_gradient(kernel_device, dtype, monkeypatch):
    monkeypatch.setattr(tiles, "available", lambda *_: False)
    block = accelerate(Bottleneck(8, 8, 1).to(kernel_device), replay=False)
    x = torch.randn(3, 8, 5, 6, device=kernel_device, dtype=dtype, requires_grad=True)
    dy = torch.randn(3, 32, 5, 6, device=kernel_device, dtype=dtype)

    def observe():
        kept = []
        counting = torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: kept.append(tensor.shape) or tensor.detach(), lambda tensor: tensor
        )
        with counting, torch.autocast(kernel_device.type, torch.bfloat16, dtype != torch.float32):
            y = block(x)
        return kept.count(y.shape), torch.autograd.grad(y, [x, *block.parameters()], dy)

    with cuda_math(tf32=False, autotune=False):
        few, remade = observe()
        monkeypatch.setattr(residual, "remaker", lambda *_: None)
        many, plain = observe()
    assert few == many - 1
    torch.testing.assert_close(remade, plain, rtol=1e-4, atol=1e-4)


def assert_input_is_remade(model, x, dy, dtype, inputs, caller, monkeypatch):
    """The last of the watched `inputs` is freed only while `caller` has `forget_input`."""

    @cuda_math(tf32=False, autotune=False, deterministic=True)
    def gradients():
        with torch.autocast(x.device.type, torch.bfloat16, dtype != torch.float32):
            loss = (model(x) * dy).sum()
        kept = inputs[-1]() is not None
        torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
        return kept, torch.autograd.grad(loss, list(model.parameters()))

    kept, ours = gradients()
    monkeypatch.setattr(caller, "forget_input", lambda _: None)
    kept_otherwise, expected = gradients()
    assert (kept, kept_otherwise) == (False, True)
    assert all(map(torch.equal, ours, expected))


@pytest.mark.parametrize("activation", [nn.ReLU, nn.SiLU])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_strided_grouped_convolution_keeps_no_input(
    kernel_device, monkeypatch, activation, dtype
):
    model = nn.Sequential(
        *(nn.Conv2d(8, 16, 1, bias=False), nn.BatchNorm2d(16), activation()),
        *(nn.Conv2d(16, 16, 3, 2, 1, groups=4, bias=False), nn.BatchNorm2d(16)),
    )
    model = accelerate(model.to(kernel_device, memory_format=torch.channels_last), replay=False)
    x, dy = (torch.randn(s, device=kernel_device) for s in [(3, 8, 6, 6), (3, 16, 3, 3)])
    inputs, run = [], planner.AsWritten.run

    def watched(step, values):
        inputs.append(weakref.ref(values[step.own[0].inputs[0].node].untyped_storage()))
        run(step, values)

    monkeypatch.setattr(planner.AsWritten, "run", watched)
    assert_input_is_remade(model, x, dy, dtype, inputs, planner, monkeypatch)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_strided_convolution_does_not_keep_the_stems_result(kernel_device, monkeypatch, dtype):
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.SiLU()),
        *(nn.Conv2d(16, 24, 3, 2, 1, bias=False), nn.BatchNorm2d(24)),
    )
    model = accelerate(model.to(kernel_device, memory_format=torch.channels_last), replay=False)
    x, dy = (torch.randn(s, device=kernel_device) for s in [(3, 3, 16, 16), (3, 24, 4, 4)])
    inputs, convolve = [], convolution._Convolve.apply

    def watched(call, x, *more):
        inputs.append(weakref.ref(x.untyped_storage()))
        return convolve(call, x, *more)

    monkeypatch.setattr(convolution._Convolve, "apply", watched)
    assert_input_is_remade(model, x, dy, dtype, inputs, chain, monkeypatch)
