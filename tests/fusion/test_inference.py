"""What only inference fuses: its results, its launches, and which weights it reads early."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.fusion.plain import block
from zoo import accelerate, explain
from zoo.layers.inception import Inception
from zoo.models.resnet import Bottleneck
from zoo.ops import kernels
from zoo.ops.checks.harness import relative_error
from zoo.ops.conv import back_to_back, low_latency_tiles
from zoo.ops.runtime import card
from zoo.ops.runtime.binding import Kernel


class Inverted(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.layers = nn.Sequential(
            *block(width, inner, 1)[:2],
            nn.ReLU6(),
            block(inner, inner, groups=inner),
            block(inner, width, 1)[:2],
        )

    def forward(self, x):
        return x + self.layers(x)


@pytest.fixture
def launches(kernel_device, monkeypatch):
    """Each launch's name, and whether it reads its weights early."""
    if card.of(kernel_device).architecture != 90:
        pytest.skip("These are the routes of compute capability 9.")
    seen, run = [], Kernel._run

    def watched(kernel, dtype, fields):
        seen.append((kernel._name, fields.get("early")))
        run(kernel, dtype, fields)

    monkeypatch.setattr(Kernel, "_run", watched)
    return seen


def evaluated(device, *layers):
    model = nn.Sequential(*layers)
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1:
            tensor.uniform_(0.5 if name.endswith("var") else -1, 1.5)
    return accelerate(model.to(device, memory_format=torch.channels_last).eval(), replay=False)


def assert_near_float64(model, channels, device, width=3):
    x = torch.randn(2, 5, width, channels, device=device).permute(0, 3, 1, 2).bfloat16()
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
        actual = model(x)
        with kernels("reference"):
            plain, exact = model(x), copy.deepcopy(model).double()(x.double())
    assert relative_error(actual, exact) < 2 * relative_error(plain, exact)


def test_few_pixels_take_one_launch_a_layer_and_see_every_change(kernel_device, launches):
    model = evaluated(kernel_device, Bottleneck(8, 8, 2), Inverted(32, 40), block(32, 8))
    assert_near_float64(model, 8, kernel_device)
    for tensor in model.parameters():
        tensor.data.mul_(-1.25)
    launches.clear()
    assert_near_float64(model, 8, kernel_device)
    assert launches == [("fixed_norms", None), ("low_latency", False), *[("low_latency", True)] * 6]
    assert "low-latency kernel (7)" in explain(model)


def test_odd_widths_and_merged_layers_are_packed_first(kernel_device, launches):
    inception = Inception(16, 8, (8, 8), (8, 8), 4, pool=nn.MaxPool2d(3, 1, 1), eps=1e-3)
    layers = inception, Inverted(28, 20)
    assert_near_float64(evaluated(kernel_device, *layers), 16, kernel_device)
    names = [name for name, _ in launches]
    assert (names.count("low_latency"), names.count("pack_all")) == (6, 1)
    assert "pack_weights" not in names


class Doubled(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, 2 * self.weight, self.bias).relu()


def test_a_weight_that_the_call_computes_is_never_read_early(kernel_device, launches):
    model = evaluated(kernel_device, block(8, 8), Doubled(8, 8, 1), block(8, 8))
    assert_near_float64(model, 8, kernel_device)
    assert [early for name, early in launches if name == "low_latency"] == [False, False, True]


def test_many_pixels_take_a_narrow_block_and_the_next_back_to_back(
    kernel_device, launches, monkeypatch
):
    monkeypatch.setattr(low_latency_tiles, "MOST_PIXELS", 0)
    monkeypatch.setattr(back_to_back, "FEWEST_PIXELS", 0)
    layers = Bottleneck(64, 64, 1), Bottleneck(256, 64, 1), block(256, 128, 1)
    model = evaluated(kernel_device, *layers)
    assert_near_float64(model, 64, kernel_device)
    assert [name for name, _ in launches] == ["fixed_norms", "pack_all", *["back_to_back"] * 2]
    assert "back-to-back kernel (5)" in explain(model)


@pytest.mark.parametrize("watched", [False, True])
def test_a_sum_takes_the_memory_of_a_shortcut_that_nothing_else_reads(
    kernel_device, launches, monkeypatch, watched
):
    monkeypatch.setattr(low_latency_tiles, "MOST_PIXELS", 0)
    monkeypatch.setattr(back_to_back, "FEWEST_PIXELS", 0)
    overwrites, kernel, features = [], back_to_back._kernel, []

    def record(dtype, **fields):
        overwrites.append(fields["y"] is fields.get("addend"))
        kernel(dtype, **fields)

    monkeypatch.setattr(back_to_back, "_kernel", record)
    layers = [Bottleneck(256, 64, 1) for _ in range(3)]
    if watched:
        layers[0].register_forward_hook(lambda *call: features.append(call[-1]))
    assert_near_float64(evaluated(kernel_device, *layers, block(256, 128, 1)), 256, kernel_device)
    assert overwrites == [False, not watched, True]
    if watched:
        ours, plain, exact = features
        assert relative_error(ours, exact) < 2 * relative_error(plain, exact)


def test_each_call_is_routed_by_its_own_sizes(kernel_device, launches, monkeypatch):
    monkeypatch.setattr(low_latency_tiles, "MOST_PIXELS", 20)
    model = evaluated(kernel_device, block(8, 8, stride=2), block(8, 8))
    for width, few in ((3, True), (5, True), (7, False), (6, True)):
        launches.clear()
        assert_near_float64(model, 8, kernel_device, width)
        names = {name for name, _ in launches}
        assert names == {"fixed_norms", "low_latency" if few else "pack_all"}
