"""Builds one of our networks beside its plain peer, and compares them with float64."""

import copy
import statistics
from collections import defaultdict
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from zoo import layers
from zoo.bench import peers
from zoo.bench.subjects import calibrate_bn, without_dropout
from zoo.models import build_model
from zoo.ops.checks.harness import relative_error
from zoo.ops.runtime.backend import cuda_math
from zoo.training.precision import autocast

CLASSES = 10
FORMS = ("train", "eval", "frozen")
WITH_BN = ("googlenet", "googlenet_v2", "resnet18", "resnet50", "shufflenet", "shufflenet_v2")
WITHOUT_BN = ("alexnet", "googlenet_v1", "overfeat", "vgg11", "vgg19")
SHUFFLENET_OPTIONS = [
    {"groups": groups, "width": width}
    for groups in (1, 2, 3, 4, 8)
    for width in (0.5, 1.0, 1.5, 2.0)
    if groups not in (2, 4) or width in (1.0, 2.0)
]
# The emulator can run these too, given time.
on_the_gpu = pytest.mark.parametrize(
    "kernel_device",
    [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("emulated", marks=pytest.mark.slow)],
    indirect=True,
)

_HIDDEN_WIDTHS = (3072, 4096)
_FEWEST_DRAWS, _MOST_DRAWS = 4, 8
# How far one draw of a rounding error may lie beyond the worst of a few others.
_SCATTER = 2
_DECISIONS = {"relu", "relu6", "hardtanh", "hardswish", "hardsigmoid", "leaky_relu", "max_pool2d"}
# On top of twice the peer's error, which can be near zero by chance.
_SLACK = {torch.float32: 1e-5, torch.float16: 5e-4, torch.bfloat16: 4e-3}


def model_pair(name, form, shape, **options):
    """Our model and its peer, with the same weights and narrow hidden linear layers."""
    with torch.device("meta"):
        pair = [build(name, CLASSES, **options) for build in (build_model, peers.build_peer)]
    if name in WITHOUT_BN:
        for model in pair:
            _narrow_hidden_layers(model)
    return _matched(*(model.to_empty(device="cpu") for model in pair), form, shape)


def unit_pair(in_channels, out_channels, groups, form, shape):
    pair = (home.ShuffleNetUnit(in_channels, out_channels, groups) for home in (layers, peers))
    return _matched(*pair, form, shape)


def _narrow_hidden_layers(model):
    """The classic classifiers hold 100 M weights, which would only slow the test."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            rows, columns = (64 if n in _HIDDEN_WIDTHS else n for n in layer.weight.shape)
            nn.Linear.__init__(layer, columns, rows, device="meta")


def _matched(ours, peer, form, shape):
    _randomise(peer, shape)
    ours.load_state_dict(peer.state_dict())
    if form == "frozen":
        ours, peer = layers.freeze_bn(ours), peers.freeze_peer(peer)
    return [without_dropout(model).train(form != "eval") for model in (ours, peer)]


@torch.no_grad()
def _randomise(peer, shape):
    """No two channels alike, and a network that amplifies rounding as little as it can.

    BN's positive biases leave about a sixth of the ReLUs off. With half of them off, each layer
    would multiply an error by 1.2, and a deep network's 16-bit gradients would be noise.
    """
    for layer in peer.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.weight.normal_(0, (2 / layer.weight[0].numel()) ** 0.5)
            if layer.bias is not None:
                layer.bias.normal_(0, 0.1)
        elif isinstance(layer, nn.BatchNorm2d):
            layer.reset_running_stats()
            layer.weight.uniform_(0.5, 1.0)
            layer.bias.uniform_(0.5, 1.0)
    calibrate_bn(peer, torch.randn(shape))
    for layer in peer.modules():
        if isinstance(layer, nn.BatchNorm2d):
            # A channel that happened to be flat would otherwise get a huge scale.
            layer.running_var += 0.1 * layer.running_var.mean()


def observe(model, images, dtype):
    """The outputs of one pass, and by module its gradients and its buffers afterwards."""
    images = images.detach().requires_grad_(images.requires_grad)
    seen = defaultdict(list)
    mixed = dtype if dtype.itemsize == 2 else torch.float32
    with autocast(images.device, mixed):
        if not model.training:
            with torch.no_grad():
                seen["output without gradients"].append(model(images))
        result = model(images)
    outputs = [result] if isinstance(result, torch.Tensor) else list(result)
    loss = 0
    for index, output in enumerate(outputs):
        seen[f"output {index}"].append(output.detach())
        upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(index)) / 16
        loss = loss + (output * upstream.to(images.device)).sum()
    loss.backward()
    if images.requires_grad:
        seen["input's gradient"].append(images.grad)
    # By module, since the gradient of a BN bias ahead of another BN is zero, and alone is noise.
    for key, parameter in model.named_parameters():
        if parameter.grad is not None:
            seen[f"gradients of {key.rpartition('.')[0]}"].append(parameter.grad)
    for key, value in sorted(model.state_dict().items()):
        if key.endswith(("running_mean", "running_var", "num_batches_tracked")):
            seen[key].append(value)
    return {key: torch.cat([x.double().flatten() for x in part]) for key, part in seen.items()}


def assert_same_in_float64(ours, peer, shape):
    images = torch.randn(shape, dtype=torch.float64).requires_grad_()
    actual, expected = (observe(model.double(), images, torch.float64) for model in (ours, peer))
    assert actual.keys() == expected.keys()
    errors = {key: relative_error(actual[key], value) for key, value in expected.items()}
    assert not {key: error for key, error in errors.items() if not error < 1e-9}


@contextmanager
def _without_cudnn():
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = True


class _Nudged(TorchFunctionMode):
    """Has each kink and max pool decide as if its input were off by `size` of its magnitude.

    The values stay exact, and only the gradients take the other way.
    """

    def __init__(self, size):
        super().__init__()
        self.size, self.generator = size, torch.Generator().manual_seed(0)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name.rstrip("_") not in _DECISIONS:
            return function(*args, **kwargs)
        x, *rest = args
        noise = torch.randn(x.shape, generator=self.generator).to(x.device)
        noise = 2 * noise if "pool" in name else noise.sign()
        moved = x + self.size * x.detach().square().mean().sqrt() * noise
        y = function(moved, *rest, **kwargs)
        exact = y + (function(x.detach().clone(), *rest, **kwargs) - y).detach()
        return x.copy_(exact) if y is moved else exact


def _errors(model, images, dtype, expected):
    actual = observe(copy.deepcopy(model), images, dtype)
    assert actual.keys() == expected.keys()
    assert not [key for key, value in actual.items() if not value.isfinite().all()]
    return {key: relative_error(actual[key], value) for key, value in expected.items()}


def _flips(exact, images, expected, size):
    """The error that comes of flipping every decision that lies within `size` of its edge."""
    both = []
    for sign in (1, -1):
        with _without_cudnn(), _Nudged(sign * size):
            both.append(_errors(exact, images.double(), torch.float64, expected))
    return {key: both[0][key] + both[1][key] for key in expected}


@cuda_math(tf32=False, autotune=False)
def assert_as_accurate(
    ours, peer, shape, device, dtype, layout=torch.channels_last, input_gradient=False
):
    """All that `observe` sees is within twice the peer's own error from float64.

    Rounding can flip a ReLU or a pool's choice, on either side, and one flip outweighs all other
    error in the gradients. So that bound must hold on some input, against the peer's median. On
    every input it must hold against the peer's worst, with room for scatter and for what that
    input's own near ties can cause, which is measured in float64.
    """
    exact = copy.deepcopy(peer).to(device, torch.float64)
    ours, peer = (model.to(device, memory_format=layout) for model in (ours, peer))
    draws, peer_errors = [], defaultdict(list)

    def bounds(typical):
        return {key: 2 * typical(found) + _SLACK[dtype] for key, found in peer_errors.items()}

    def least():
        return {key: min(errors[key] for *_, errors in draws) for key in peer_errors}

    while len(draws) < _FEWEST_DRAWS or (
        len(draws) < _MOST_DRAWS and _misses(least(), bounds(statistics.median))
    ):
        images = torch.randn(shape).to(device, dtype).float().requires_grad_(input_gradient)
        # Planning its convolutions would take cuDNN longer than running them takes torch.
        with _without_cudnn():
            expected = observe(copy.deepcopy(exact), images.double(), torch.float64)
        given = images.contiguous(memory_format=layout)
        draws.append((images, expected, _errors(ours, given, dtype, expected)))
        for key, error in _errors(peer, given, dtype, expected).items():
            peer_errors[key].append(error)

    misses = _misses(least(), bounds(statistics.median))
    allowed = {key: _SCATTER * bound for key, bound in bounds(max).items()}
    rounding = max(bound for key, bound in allowed.items() if key.startswith("output"))
    for images, expected, errors in draws:
        if not misses and _misses(errors, allowed):
            flips = _flips(exact, images, expected, rounding)
            misses = _misses(errors, {key: allowed[key] + flips[key] for key in allowed})
    # Outputs come first, and the last layers' gradients show where a backward fault starts.
    shown = misses if len(misses) <= 16 else [*misses[:8], "...", *misses[-8:]]
    assert not misses, f"{len(misses)} of {len(allowed)} are off:\n" + "\n".join(shown)


def _misses(errors, bounds):
    return [
        f"{key}: {errors[key]:.1e}, where {bound:.1e} is allowed"
        for key, bound in bounds.items()
        if errors[key] > bound
    ]
