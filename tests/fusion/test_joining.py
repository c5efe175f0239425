"""Upsampling, and the copies around a concatenation: U-Nets, feature pyramids and CSP blocks."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import FeaturePyramidNetwork, FrozenBatchNorm2d

from tests.fusion.plain import assert_as_plain, block, program, replays, steps_of, traces
from tests.fusion.test_plans import left_to_torch, traced
from zoo import accelerate
from zoo.fusion.fusions.transposed import Transposed
from zoo.fusion.graph import name_of
from zoo.fusion.planner import Expose
from zoo.ops.checks.harness import relative_error
from zoo.ops.runtime.binding import Kernel


class Skip(nn.Module):
    def __init__(self, after=None, width=8, **how):
        super().__init__()
        self.first, self.down, self.how = block(3, 8), block(8, width, stride=2), how
        self.after = after or block(8 + width, 8)

    def forward(self, x):
        skip = self.first(x)
        up = F.interpolate(self.down(skip), skip.shape[2:], **self.how)
        return self.after(torch.cat([up, skip], 1))


class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.levels = nn.ModuleList([block(3, 8), block(8, 8, stride=2), block(8, 8, stride=2)])
        self.pyramid = FeaturePyramidNetwork([8, 8, 8], 12)

    def forward(self, x):
        maps = self.pyramid({str(i): (x := level(x)) for i, level in enumerate(self.levels)})
        return sum(each.mean((2, 3)) for each in maps.values())


class Csp(nn.Module):
    def __init__(self, depth, after=None):
        super().__init__()
        self.first, self.after = block(3, 16, 1), after or block(8 * (2 + depth), 8, 1)
        self.units = nn.ModuleList(nn.Sequential(block(8, 8), block(8, 8)) for _ in range(depth))

    def forward(self, x):
        ys = list(self.first(x).chunk(2, 1))
        for unit in self.units:
            ys.append(ys[-1] + unit(ys[-1]))
        return self.after(torch.cat(ys, 1))


class Overwritten(nn.Module):
    """A term that another reader keeps for its backward pass, in a result that is then changed."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = block(3, 8), nn.BatchNorm2d(8)

    def forward(self, x):
        y = self.first(x)
        return torch.cat([y, self.norm(y)], 1).mul_(2)


def frozen(width):
    """Its result is float32 under autocast on any device."""
    return nn.Sequential(nn.Conv2d(3, width, 1), FrozenBatchNorm2d(width))


NETWORKS = {
    "skip": Skip,
    "skip of an odd width": lambda: Skip(width=6, mode="bilinear", align_corners=True),
    "skip that is returned": lambda: Skip(nn.Identity(), mode="bilinear"),
    "skip for a dilated layer": lambda: Skip(block(16, 8, dilation=2), mode="nearest-exact"),
    "pyramid": Pyramid,
    "frozen": lambda: nn.Sequential(
        frozen(8), nn.UpsamplingBilinear2d(scale_factor=1.5), nn.ConvTranspose2d(8, 8, 2, 2)
    ),
    "csp": lambda: Csp(1),
    "csp of five parts": lambda: Csp(3),
    "overwritten": Overwritten,
}


@pytest.fixture
def launches(monkeypatch):
    """Each kernel's name, dtype and fields."""
    seen, run = [], Kernel._run

    def record(kernel, dtype, fields):
        seen.append((kernel._name, dtype, fields))
        run(kernel, dtype, fields)

    monkeypatch.setattr(Kernel, "_run", record)
    return seen


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_is_as_written(name, device):
    model = accelerate(NETWORKS[name](), replay=False).to(device)
    assert_as_plain(model, torch.randn(3, 3, 7, 5, device=device))
    assert program(model).regions


@pytest.mark.parametrize("name", ["skip", "skip of an odd width", "csp", "csp of five parts"])
def test_nothing_is_left_to_torch(name):
    assert not left_to_torch(traced(NETWORKS[name](), 3))


@pytest.mark.parametrize(
    ("name", "dtypes"),
    [
        ("skip", [torch.bfloat16]),
        ("skip that is returned", [torch.float32]),
        ("skip for a dilated layer", [torch.bfloat16]),
        ("pyramid", [torch.bfloat16] * 2),
        ("frozen", [torch.bfloat16]),
    ],
)
@pytest.mark.usefixtures("upsampling_in_float32")
def test_16_bits_are_stored_for_convolutions_alone(name, dtypes, device, launches):
    plain = NETWORKS[name]().to(device, memory_format=torch.channels_last)
    model, x = accelerate(copy.deepcopy(plain), replay=False), torch.randn(3, 3, 7, 5).to(device)
    with torch.autocast(device.type, torch.bfloat16):
        actual, expected = model(x), plain(x)
    assert [dtype for kernel, dtype, _ in launches if kernel == "upsample"] == dtypes
    assert actual.dtype == expected.dtype and relative_error(actual, expected) < 0.02


class Resized(nn.Module):
    def __init__(self, mode):
        super().__init__()
        self.conv, self.norm, self.mode = nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), mode

    def forward(self, x):
        y = F.interpolate(self.conv(x), scale_factor=2, mode=self.mode)
        return y, self.norm(y).relu(), torch.ones(1, dtype=y.dtype)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
@pytest.mark.usefixtures("upsampling_in_float32")
def test_the_users_code_sees_autocasts_float32(mode, device):
    model = accelerate(Resized(mode).to(device, memory_format=torch.channels_last))
    with torch.autocast(device.type, torch.bfloat16):
        outputs = model(torch.randn(2, 3, 4, 4, device=device))
    assert program(model).regions and [y.dtype for y in outputs] == [torch.float32] * 3


class Relaid(nn.Module):
    def __init__(self, last):
        super().__init__()
        self.first, self.last = block(3, 16), last

    def forward(self, x):
        return self.last(self.first(x).contiguous()).tanh()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "last",
    [nn.Conv2d(16, 8, 1), nn.Conv2d(16, 8, 3, dilation=2), nn.ConvTranspose2d(16, 3, 4, 2, 1)],
    ids=["fused", "dilated", "transposed"],
)
def test_a_convolutions_input_is_not_turned_to_nchw(last, layout, device):
    plain = Relaid(copy.deepcopy(last)).to(device, memory_format=layout)
    model = accelerate(copy.deepcopy(plain), replay=False)
    x = torch.randn(2, 3, 6, 7, device=device).contiguous(memory_format=layout)
    assert_as_plain(model, x)
    assert model(x).stride() == plain(x).stride()
    steps = steps_of(program(model))
    assert "contiguous" not in [name_of(op.node) for step in steps for op in step.own]
    assert not [s for s in steps if isinstance(s, Expose) and s.op.width == 16 and s.layout]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "after",
    [nn.InstanceNorm2d(12), nn.GroupNorm(2, 12), nn.BatchNorm2d(12), nn.Tanh()],
    ids=lambda layer: type(layer).__name__,
)
def test_a_transposed_convolution_adds_its_bias_once(after, layout, device):
    up = nn.ConvTranspose2d(6, 12, 3, 2, 1, output_padding=1)
    nn.init.normal_(up.bias)
    plain = nn.Sequential(up, copy.deepcopy(after), nn.ConvTranspose2d(12, 3, 2, 2, bias=False))
    model = accelerate(plain.to(device, memory_format=layout))
    for _ in range(4):
        assert_as_plain(model, torch.randn(2, 6, 3, 4, device=device).to(memory_format=layout))
    assert replays(model)
    assert sum(isinstance(step, Transposed) for step in steps_of(program(model))) == 2


def test_a_replay_writes_the_terms_anew(device):
    model = accelerate(Csp(1)).to(device)
    for _ in range(4):
        assert_as_plain(model, torch.randn(2, 3, 4, 4, device=device))
    assert replays(model)


def test_a_pyramid_adds_while_it_upsamples():
    steps = steps_of(traced(Pyramid(), 3))
    assert [len(step.own) for step in steps if step.name == "upsampling"] == [2, 2]


def test_sizes_may_change(device):
    model = accelerate(Skip(mode="bilinear"), replay=False).to(device)
    for side in (6, 9, 12, 13):
        assert_as_plain(model, torch.randn(2, 3, side, side + 1, device=device))
    assert traces(model) == 2
    assert Counter(step.name for step in steps_of(program(model)))["upsampling"] == 1


@pytest.mark.parametrize(("name", "readers"), [("skip", 2), ("csp", 3)])
def test_only_what_a_convolution_reads_too_is_copied(name, readers, device, launches):
    model = accelerate(NETWORKS[name](), replay=False).to(device)
    model(torch.randn(2, 3, 4, 4, device=device)).sum().backward()
    copied, summed = [fields for kernel, _, fields in launches if kernel == "add_rows"]
    assert (len(copied["x"]), 1 + len(summed["addends"])) == (1, readers)
