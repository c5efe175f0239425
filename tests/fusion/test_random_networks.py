"""Small random networks: the plan gives the plain `forward`'s outputs, gradients and state."""

import copy
import random
import sys

import pytest
import torch
import torch.nn.functional as F
from timm.layers import LayerNorm2d
from timm.models.convnext import ConvNeXtBlock
from torch import nn
from torchvision.models.shufflenetv2 import channel_shuffle
from torchvision.ops import FrozenBatchNorm2d, SqueezeExcitation, StochasticDepth

from tests.fusion.plain import program
from tests.models.parity import assert_as_accurate, observe, on_the_gpu
from zoo import accelerate
from zoo.ops.conv import spatial, tiles

pytestmark = pytest.mark.usefixtures("norms_in_float32", "upsampling_in_float32")

WIDTHS = (4, 6, 8, 12, 16, 18)
# Sizes and dilations.
DEPTHWISE = [(3, 1), (5, 1), (7, 1), (3, 2), (3, 4)]
ACTIVATIONS = [
    torch.relu,
    torch.Tensor.relu,
    torch.relu_,
    lambda x: F.relu(x, inplace=True),
    nn.ReLU(),
    nn.ReLU(inplace=True),
    nn.GELU(),
    nn.ReLU6(inplace=True),
    nn.SiLU(inplace=True),
    F.silu,
    nn.Hardswish(),
    nn.GELU("tanh"),
    nn.LeakyReLU(0.2, inplace=True),
    F.leaky_relu,
    nn.LeakyReLU(0.3),  # The kernels lack this slope.
]


@pytest.fixture(autouse=True)
def fixed_depths(monkeypatch):
    """Stochastic depth gives every model and dtype the same factors, of which the first is zero."""

    def scale(x, *_):
        return x * (torch.arange(len(x), device=x.device) / 2).to(x.dtype).view(-1, 1, 1, 1)

    monkeypatch.setattr(sys.modules[StochasticDepth.__module__], "stochastic_depth", scale)


class Shifted(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) + 0.25


class Network(nn.Module):
    """Each instruction adds a value, from layers and from any of the values before it."""

    def __init__(self, seed, widths=WIDTHS):
        super().__init__()
        self.choices = widths
        self.layers, self.program = nn.ModuleList(), []
        draw, self.turns = random.Random(seed), random.Random(~seed)
        self.widths = [draw.choice((3, 8, 12))]
        makers = [self._unit] * 4 + [self._sum, self._cat] * 2
        makers += [self._branches, self._pool, self._foreign, self._norm, self._halves]
        makers += [self._excite, self._dense, self._upsample, self._upsample, self._csp]
        makers += [self._image_norm, self._inverted]
        self._unit(draw, 0)
        if widths is not WIDTHS:
            inner = self._unit(draw, len(self.widths) - 1, size=1)
            wide = nn.Conv2d(self.widths[inner], 64, 3, padding=1, bias=False)
            self._emit([wide, self._new_norm(draw, 64)], [inner], 64)
        for _ in range(draw.randint(3, 7)):
            tensors = [index for index, width in enumerate(self.widths) if width]
            recent = tensors[-1]
            draw.choice(makers)(draw, recent if draw.random() < 0.7 else draw.choice(tensors))
        read = {source for _, sources in self.program for source in sources}
        self.outputs = [i for i in range(len(self.widths)) if i not in read or draw.random() < 0.1]

    def _emit(self, steps, sources, width):
        """A step is a function, or a layer, which the program holds by its place."""
        places = []
        for step in steps:
            if isinstance(step, nn.Module):
                self.layers.append(step)
                step = len(self.layers) - 1
            places.append(step)
        self.program.append((places, sources))
        self.widths.append(width)
        return len(self.widths) - 1

    def _convolution(self, transposed):
        return nn.ConvTranspose2d if self.turns.random() < transposed else nn.Conv2d

    def _activation(self, draw):
        return copy.deepcopy(draw.choice(ACTIVATIONS))

    def _new_norm(self, draw, width):
        norm = draw.choice([nn.BatchNorm2d] * 5 + [FrozenBatchNorm2d, Shifted])(width)
        with torch.no_grad():
            norm.weight.uniform_(0.5, 1.5), norm.bias.uniform_(0, 1)
            norm.running_mean.normal_(0, 0.2), norm.running_var.uniform_(0.5, 1.5)
        norm.requires_grad_(draw.random() < 0.8)
        return norm.train(draw.random() < 0.7)

    def _unit(self, draw, source, width=None, size=None):
        inputs, width = self.widths[source], width or draw.choice(self.choices)
        size, groups = size or draw.choice((1, 1, 3) if self.choices is WIDTHS else (1, 3, 3)), 1
        dilation = 1
        if size == 3 and width == inputs and draw.random() < 0.8:
            (size, dilation), groups = draw.choice(DEPTHWISE), width
        elif inputs % 2 == width % 2 == 0 and draw.random() < 0.2:
            groups = 2
        bias = draw.random() < 0.3
        layer = self._convolution(0.1)
        options = {"dilation": dilation, "groups": groups, "bias": bias}
        steps = [layer(inputs, width, size, 1, size // 2 * dilation, **options)]
        if draw.random() < 0.8:
            steps.append(self._new_norm(draw, width))
        if draw.random() < 0.7:
            steps.append(self._activation(draw))
        made = self._emit(steps, [source], width)
        return self._unit(draw, made, width, 3) if groups == 1 and draw.random() < 0.2 else made

    def _norm(self, draw, source):
        width = self.widths[source]
        self._emit([self._new_norm(draw, width), self._activation(draw)], [source], width)

    def _image_norm(self, draw, source):
        width = self.widths[source]
        norms = [nn.GroupNorm(draw.choice((1, 2 - width % 2)), width), LayerNorm2d(width)]
        norms += [nn.InstanceNorm2d(width, affine=draw.random() < 0.5)]
        convolution = self._convolution(0.5)
        steps = [convolution(width, width, 1, bias=draw.random() < 0.5)] * (draw.random() < 0.7)
        steps += [draw.choice(norms), *[self._activation(draw)] * (draw.random() < 0.5)]
        steps += [StochasticDepth(0.3, "row")] * (draw.random() < 0.3)
        made = self._emit(steps, [source], width)
        if draw.random() < 0.6:
            after = [self._activation(draw)] * (draw.random() < 0.7)
            self._emit([torch.add, *after], draw.sample([made, source], 2), width)

    def _inverted(self, draw, source):
        width, options = self.widths[source], {"kernel_size": 3, "ls_init_value": 0.5}
        options |= {"use_grn": draw.random() < 0.3, "conv_mlp": draw.random() < 0.3}
        block = ConvNeXtBlock(width, mlp_ratio=2, **options)
        block.drop_path = draw.choice([nn.Identity(), StochasticDepth(0.3, "row")])
        self._emit([block], [source], width)

    def _sum(self, draw, source):
        width = self.widths[source]
        main = self._unit(draw, self._unit(draw, source, size=1), width)
        other = source if draw.random() < 0.6 else self._unit(draw, source, width, 1)
        # A product is a tensor of its own, which nothing has saved for a backward pass.
        in_place = lambda a, b: (a * 1).add_(b)  # noqa: E731
        last = self.program[main - 1][0][-1]
        if isinstance(last, int) and isinstance(self.layers[last], nn.BatchNorm2d):
            in_place = torch.Tensor.add_
        broadcast = lambda a, b: a + b.mean((2, 3), keepdim=True)  # noqa: E731
        if draw.random() < 0.25:
            main = self._emit([StochasticDepth(0.3, "row")], [main], width)
        steps = [draw.choice([torch.add, lambda a, b: b + a, in_place, in_place, broadcast])]
        steps += [self._activation(draw)] * (draw.random() < 0.7)
        self._emit(steps, [main, other], width)

    def _excite(self, draw, source):
        source = self._unit(draw, source) if draw.random() < 0.7 else source
        kinds = draw.choice((nn.ReLU, nn.SiLU, nn.GELU)), draw.choice((nn.Sigmoid, nn.Hardsigmoid))
        width = self.widths[source]
        self._emit([SqueezeExcitation(width, 4, *kinds)], [source], width)

    def _dense(self, draw, source):
        growth = draw.choice((8, 8, 6))
        parts = [self._unit(draw, source, 16)]
        for _ in range(draw.choice((3, 5))):
            width = sum(self.widths[part] for part in parts)
            steps = [lambda *parts: torch.cat(parts, 1), self._new_norm(draw, width)]
            joined = self._emit([*steps, self._activation(draw)], list(parts), width)
            parts.append(self._emit([nn.Conv2d(width, growth, 1, bias=False)], [joined], growth))

    def _cat(self, draw, source):
        parts = [source, *(self._unit(draw, source) for _ in range(draw.choice((1, 1, 2, 4))))]
        draw.shuffle(parts)
        self._join(draw, parts)

    def _branches(self, draw, source):
        self._join(draw, [self._unit(draw, source, size=1) for _ in range(3)])

    def _join(self, draw, parts):
        width = sum(self.widths[part] for part in parts)
        steps = [lambda *parts: torch.cat(parts, dim=1)]
        steps += [self._activation(draw)] * (draw.random() < 0.3)
        if width % 2 == 0 and draw.random() < 0.6:
            steps.append(draw.choice([nn.ChannelShuffle(2), lambda x: channel_shuffle(x, 2)]))
        elif width % 3:
            steps.append(nn.MaxPool2d(3, 1, 1))
        made = self._emit(steps, parts, width)
        if draw.random() < 0.4:
            self._halves(draw, made)

    def _halves(self, draw, source):
        width = self.widths[source]
        both = self._emit([lambda x: x.chunk(2, 1)], [source], None)
        left = self._emit([lambda parts: parts[0]], [both], width - width // 2)
        right = self._emit([lambda parts: parts[1]], [both], width // 2)
        self._join(draw, [left, self._unit(draw, right)])

    def _upsample(self, draw, source):
        width, mode = self.widths[source], draw.choice(("nearest", "nearest-exact", "bilinear"))
        corners = (mode == "bilinear" and draw.random() < 0.5) or None
        small = self._unit(draw, self._emit([nn.AvgPool2d(2)], [source], width), width)
        resize = lambda x, like: F.interpolate(x, like.shape[2:], None, mode, corners)  # noqa: E731
        parts = [self._emit([resize], [small, source], width), source]
        parts[1] = self._unit(draw, source, width) if draw.random() < 0.5 else source
        draw.shuffle(parts)
        step, made = draw.choice([(torch.add, width), (lambda *xs: torch.cat(xs, 1), 2 * width)])
        made = self._emit([step], parts, made)
        if draw.random() < 0.7:
            self._unit(draw, made)

    def _csp(self, draw, source):
        both = self._emit([lambda x: x.chunk(2, 1)], [self._unit(draw, source, 16)], None)
        parts = [self._emit([lambda halves, i=i: halves[i]], [both], 8) for i in (0, 1)]
        for _ in range(draw.choice((1, 3))):
            parts.append(self._emit([torch.add], [parts[-1], self._unit(draw, parts[-1], 8)], 8))
        joined = self._emit([lambda *parts: torch.cat(parts, 1)], parts, 8 * len(parts))
        if draw.random() < 0.7:
            self._unit(draw, joined)

    def _pool(self, draw, source):
        pools = [nn.MaxPool2d(3, 1, 1), nn.AvgPool2d(3, 1, 1), lambda x: F.max_pool2d(x, 3, 1, 1)]
        self._emit([draw.choice(pools)], [source], self.widths[source])

    def _foreign(self, draw, source):
        width = self.widths[source]
        steps = [
            [nn.LocalResponseNorm(2)],
            [lambda x: x * x.mean((2, 3), keepdim=True).sigmoid()],
            [nn.Conv2d(width, width, 3, padding=2, dilation=2)],
            [lambda x: x.flip(1) * 1, lambda x: x.mul_(2)],
        ]
        self._emit(draw.choice(steps), [source], width)

    def forward(self, x):
        values = [x]
        for steps, sources in self.program:
            arguments = [values[source] for source in sources]
            for step in steps:
                arguments = [(self.layers[step] if isinstance(step, int) else step)(*arguments)]
            values += arguments
        return tuple(values[index] for index in self.outputs if index and self.widths[index])


def pair(seed, widths=WIDTHS, size=(5, 4)):
    plain = Network(seed, widths)
    return accelerate(copy.deepcopy(plain)), plain, (3, plain.widths[0], *size)


def check(seed, device, *scale):
    ours, plain, shape = pair(seed, *scale)
    layout = torch.channels_last if seed % 4 < 2 else torch.contiguous_format
    dtype = torch.bfloat16 if seed % 2 else torch.float32
    assert_as_accurate(ours, plain, shape, device, dtype, layout, input_gradient=seed % 3 == 0)

    x = torch.randn(shape, device=device).contiguous(memory_format=layout)
    x.requires_grad_(seed % 3 == 0)
    # Every other network is also traced without gradients.
    mixed = torch.autocast(device.type, torch.bfloat16, enabled=seed % 2 == 1)
    with torch.set_grad_enabled(seed % 8 < 4), mixed:
        outputs = zip(ours(x), plain(x), strict=True)
    assert program(ours).regions
    for actual, expected in outputs:
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        # On CUDA, some of torch's layers give NCHW within a channels_last model.
        if layout is torch.contiguous_format:
            assert actual.is_contiguous() or not expected.is_contiguous()


@pytest.mark.parametrize("seed", range(12))
def test_the_plan_is_the_forward(seed, kernel_device):
    check(seed, kernel_device)


@on_the_gpu
@pytest.mark.parametrize("seed", range(12, 48))
def test_more(seed, kernel_device):
    check(seed, kernel_device)


@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in (3, 7))])
def test_wide_networks_reach_the_3x3_kernels(seed, kernel_device, monkeypatch):
    if not tiles.available(torch.empty(0, dtype=torch.bfloat16, device=kernel_device), "3x3"):
        pytest.skip("The 3×3 kernels need compute capability 9.")
    launched = set()
    for name in ("_forward", "_backward"):
        kernel = getattr(spatial, name)
        monkeypatch.setattr(spatial, name, lambda *a, f=kernel, **k: launched.add(f) or f(*a, **k))
    monkeypatch.setattr(spatial, "FEWEST_PIXELS", 0)
    check(seed, kernel_device, (60, 64), (2, 47))
    assert len(launched) == 2


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(48, 400))
def test_many_more(seed, emulated):
    check(seed, emulated)


@pytest.mark.parametrize("seed", range(8))
def test_a_replay_is_the_plan_to_the_bit(seed, device):
    ours, _, shape = pair(seed)
    eager = accelerate(copy.deepcopy(ours.to(device)), replay=False)
    for _ in range(4):
        x = torch.randn(shape, device=device).requires_grad_()
        actual, expected = (observe(model, x, torch.bfloat16) for model in (ours, eager))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
