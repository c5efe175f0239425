"""A `forward` is any Python, and tracing may freeze none of it."""

import os
import random
import sys
import time
from collections import OrderedDict, deque
from enum import Enum
from functools import cache
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import zoo
from tests.fusion.plain import (
    Small,
    assert_as_plain,
    block,
    close,
    images,
    program,
    replays,
    small,
    traces,
    with_forward,
)
from zoo.fusion.accelerated import accelerated
from zoo.ops import kernels

Sign = Enum("Sign", {"PLUS": 1, "MINUS": -1})
DICE = random.Random()
SCALE = 1.0


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, dy):
        return -dy


def without_gradients(self, x):
    with torch.no_grad():
        x = self.stem(x)
    return self.inner(x)


def in_float32(self, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        y = self.stem[0](x).float().round()
    return self.stem[1:](y)


def changes_its_input(self, x):
    x -= 1
    return self.features(x)


def changes_a_value_between_its_readers(self, x):
    y = self.stem[:2](x)
    before = (y + y).relu()
    y[:, :3] = 0
    return self.pool(before) + self.pool(y)


def shares_a_norm(self, x):
    y = self.stem(x)
    first, second = self.inner[0](y), self.inner[0](y * 2 + 1)
    second = self.inner[1](second)
    return self.inner[1](first).relu() + second


def checks_types(self, x):
    y = self.features(x)
    facts = isinstance(y.size(2), int), y.dtype is torch.float32, type(self.fc.bias) is nn.Parameter
    return y if all(facts) else -y


def changes_a_viewed_value(self, x):
    y = self.stem[:2](x)
    flat = y.flatten(1)
    return self.inner(y.relu_()), flat


def switches_a_mode(self, x):
    teacher = self.stem.eval()(x).detach()
    return self.stem.train()(x) - teacher


def updates_through_data(self, x):
    norm = self.stem[1]
    statistics = norm.running_mean.data, norm.running_var.data
    return self.inner(F.batch_norm(self.stem[0](x), *statistics, norm.weight, None, True))


def changes_what_a_kernel_keeps(self, x):
    y = self.stem[:2](x)
    y += F.conv2d(y.relu(), self.last[0].weight[:, :1], padding=1, groups=12)
    return y


def changes_a_result_that_a_kernel_keeps(self, x):
    y, factor = self.inner[0](self.stem(x)), self.fc.weight.detach()[0, :8, None, None]
    y += F.gelu(y * factor + factor)
    return y


def drops_a_result(self, x):
    y = self.stem(x)
    F.dropout(self.last(self.inner(y)), training=False)
    return y


@torch.no_grad()
def reads_statistics_as_they_move(self, x):
    y, norm = self.stem[0](x), self.stem[1]
    y = y * norm.running_var[:, None, None] + norm(y)
    return F.conv2d(self.inner(y), self.last[0].weight, norm.running_mean).relu()


def assigns_data(self, x):
    self.stem[0].weight.data = self.stem[0].weight.data.clamp(-0.1, 0.1)
    return self.features(x)


def asserts(self, x):
    assert x.isfinite().all()
    return self.features(x)


def catches(self, x):
    try:
        return torch.linalg.cholesky(-self.fc.weight[:, :5].abs())
    except RuntimeError:
        return self.features(x)


@cache
def cached_noise(device):
    return torch.rand(12, 1, 1, device=device, generator=torch.Generator(device).manual_seed(0))


PLANNED = {
    "view": lambda self, x: self.features(x).view(x.size(0), -1),
    "sizes": lambda self, x: F.interpolate(self.features(x), x.shape[2:]) * x.shape[0] ** 0.5,
    "size of a result": lambda self, x: (y := self.features(x)).view(y.shape[0], -1) / y.size(1),
    "noise": lambda self, x: self.features(x + torch.randn(x.shape, device=x.device)),
    "noise of the CPU": lambda self, x: self.features(x + torch.randn(1).to(x.device)),
    "isinstance": lambda self, x: self.features(x) if isinstance(x, torch.Tensor) else None,
    "own tensors": lambda self, x: self.features(x) * self.fc.weight.sum() * len(self.fc.bias),
    "nested outputs": lambda self, x: OrderedDict(a=[self.stem(x)], b=self.features(x * 2)),
    "returns its input": lambda self, x: (x, self.features(x)),
    "changes its input": changes_its_input,
    "changes a value": changes_a_value_between_its_readers,
    "shares a norm": shares_a_norm,
    "a computed shape": lambda self, x: y if (y := self.features(x)).shape[2] > 2 else -y,
    "no_grad": without_gradients,
    "autocast": in_float32,
    "type tests": checks_types,
    "a view that is changed later": changes_a_viewed_value,
    "a mode and back": switches_a_mode,
    "a normed picture": lambda self, x: F.conv2d(
        x.relu(), self.stem[0].weight[:, :, :1, :1]
    ).relu(),
    "statistics through data": updates_through_data,
    "a change after a reader": changes_what_a_kernel_keeps,
    "a change after a norm": changes_a_result_that_a_kernel_keeps,
    "an unused result": drops_a_result,
    "moving statistics": reads_statistics_as_they_move,
}
AS_WRITTEN = {
    "data": lambda self, x: self.features(x) * (2 if x.sum() > 0 else 3),
    "item": lambda self, x: self.features(x) * x.max().item(),
    "torch's dice": lambda self, x: self.features(x) * (2 if torch.rand(1) < 0.5 else 3),
    "mask": lambda self, x: (y := self.features(x))[y > 0.1].mean(),
    "a cache": lambda self, x: self.features(x) * cached_noise(x.device),
    "new data": assigns_data,
    "an assertion": asserts,
    "a caught error": catches,
    "function": lambda self, x: self.inner(Reversed.apply(self.stem(x))),
    "checkpoint": lambda self, x: checkpoint(self.inner, self.stem(x), use_reentrant=False),
    "reentrant": lambda self, x: checkpoint(self.inner, self.stem(x), use_reentrant=True),
}


@pytest.mark.parametrize("name", [*PLANNED, *AS_WRITTEN])
def test_it_is_the_plain_model_and_a_short_batch_costs_no_trace(name, device):
    model = with_forward((PLANNED | AS_WRITTEN)[name], device)
    for batch in (3, 3, 3, 3, 2):
        assert_as_plain(model, images(device, batch))
    assert traces(model) == 1
    if name in AS_WRITTEN:
        assert isinstance(accelerated(model).last, str) and program(model.inner).regions
    else:
        assert program(model).regions


def test_a_branch_on_the_inputs_shape_has_a_plan_each_way(device):
    model = with_forward(lambda self, x: self.features(x) * (2 if x.shape[3] > 8 else 3), device)
    for side in (8, 10, 6, 12):
        assert_as_plain(model, images(device, side=side))
    assert program(model).regions and traces(model) == 3


def test_optional_arguments(device):
    def forward(self, x, scale=1, *, extra=None):
        return self.features(x if extra is None else x + extra["noise"]) * scale

    model, x = with_forward(forward, device), images(device)
    for _ in range(4):
        assert_as_plain(model, x)
        assert_as_plain(model, x, 3)
        assert_as_plain(model, x, extra={"noise": torch.randn_like(x)})


@pytest.mark.parametrize("draw", [random.random, np.random.rand, DICE.random])
def test_pythons_random_numbers_are_drawn_in_every_call(draw, device):
    model = with_forward(lambda self, x: self.features(x).sum() * 0 + draw(), device)
    random.seed(3), np.random.seed(3), DICE.seed(3)
    actual = [model(images(device)).item() for _ in range(5)]
    random.seed(3), np.random.seed(3), DICE.seed(3)
    assert actual == pytest.approx([draw() for _ in range(5)])


def test_counters_count(device):
    total = 0

    def in_a_closure(self, x):
        nonlocal total
        total += 1
        return self.features(x)

    def on_self(self, x):
        self.count += 1
        return self.features(x)

    def in_a_list(self, x):
        self.counts[0] += 1
        return self.features(x)

    def in_an_object(self, x):
        bump(self.tally)
        return self.features(x)

    def bump(tally):
        tally.count += 1

    def in_a_buffer(self, x):
        self.steps.add_(1)
        return self.features(x)

    models = [
        with_forward(forward, device, count=0, counts=[0], tally=SimpleNamespace(count=0))
        for forward in (in_a_closure, on_self, in_a_list, in_an_object, in_a_buffer)
    ]
    models[4].register_buffer("steps", torch.zeros((), device=device))
    for model in models * 5:
        model(images(device))
    counts = total, models[1].count, models[2].counts[0], models[3].tally.count, models[4].steps
    assert counts == (5,) * 5


def test_stored_tensors_are_those_of_the_last_call(device):
    store = {}

    def keep(self, y):
        self.kept = y
        return y

    def elsewhere(self, x):
        store["y"] = self.features(x)
        return store["y"] * 1

    on_self = with_forward(lambda self, x: keep(self, self.features(x)) * 1, device)
    other = with_forward(elsewhere, device)
    for _ in range(4):
        assert torch.equal(on_self(images(device)), on_self.kept)
        assert torch.equal(other(images(device)), store["y"])


def test_a_setting_in_an_object_or_a_list_is_read_in_every_call(device):
    config, scales = SimpleNamespace(scale=1), [1]
    first = with_forward(
        lambda self, x: self.features(x) * self.config.scale, device, config=config
    )
    second = with_forward(lambda self, x: self.features(x) * self.scales[0], device, scales=scales)
    for scale in (1, 1, 1, 1, 2):
        config.scale = scales[0] = scale
        assert_as_plain(first, images(device))
        assert_as_plain(second, images(device))


def test_the_blocks_around_a_layer_that_cannot_be_traced_are_fused(device):
    class Clipped(nn.Module):
        def forward(self, x):
            return x.clamp(max=x.mean().item())

    model = zoo.accelerate(nn.Sequential(block(3, 6), Clipped(), block(6, 6))).to(device)
    assert_as_plain(model, images(device), calls=4)
    assert "4 of 4 convolutions and norms are fused" in zoo.explain(model)
    assert "x.clamp(max=x.mean().item())" in zoo.explain(model)


def test_a_number_that_changes_at_every_step_costs_no_trace_each_time(device, monkeypatch):
    def forward(self, x, offset):
        return self.features(x) * SCALE * type(self).gain * self.config.gain + offset + self.step

    model = with_forward(forward, device, config=type("Config", (), {}))
    for step in range(2, 10):
        monkeypatch.setattr(sys.modules[__name__], "SCALE", 1 + step / 7)
        type(model).gain, model.config.gain, model.step = 1 / (step + 0.5), step + 0.1, step
        assert_as_plain(model, images(device), offset=step / 10)
    assert traces(model) == 2 and replays(model) == 5


def test_the_clock_is_read_in_every_call(device):
    model = with_forward(lambda self, x: (self.features(x), time.perf_counter()), device)
    for _ in range(4):
        assert time.perf_counter() < model(images(device))[1]


def test_patched_methods_and_classes_are_seen(device, monkeypatch):
    class Doubling(nn.Conv2d):
        def forward(self, x):
            return 2 * super().forward(x)

    model, x = with_forward(Small.forward, device), images(device)
    for patch in [
        lambda: None,
        lambda: setattr(type(model), "features", lambda self, x: self.stem(x)),
        lambda: monkeypatch.setattr(nn.ReLU, "forward", lambda _, x: x.abs()),
        lambda: setattr(model.stem[0], "__class__", Doubling),
        lambda: setattr(model.stem, "forward", lambda x: x.repeat(1, 4, 1, 1)),
    ]:
        patch()
        assert_as_plain(model, x, calls=3)
        assert program(model)


def test_state_that_dynamo_overlooks_is_seen(device, monkeypatch):
    settings, holder = ModuleType("settings"), type("Holder", (), {"sign": Sign.PLUS})

    def helper(gain=1):
        return gain * getattr(helper, "gain", 1) * getattr(settings, "gain", 1) * holder.sign.value

    model = with_forward(lambda m, x: m.stem(x) * helper() * int(os.getenv("GAIN", "1")), device)
    for change in [
        lambda: None,
        lambda: monkeypatch.setenv("GAIN", "2"),
        lambda: setattr(settings, "gain", 3),
        lambda: setattr(helper, "gain", 5),
        lambda: setattr(helper, "__defaults__", (7,)),
        lambda: setattr(holder, "sign", Sign.MINUS),
    ]:
        change()
        assert_as_plain(model, images(device), calls=2)


def test_a_bounded_history_stays_bounded(device):
    def forward(self, x):
        self.history.append(1.0)
        return self.stem(x) * len(self.history)

    assert_as_plain(with_forward(forward, device, history=deque(maxlen=2)), images(device), calls=4)


def test_an_error_leaves_the_modes_as_they_were(device):
    def forward(self, x, index):
        y = self.stem(x)
        with torch.no_grad(), torch.autocast(x.device.type):
            return y, index.new_zeros(2)[index]

    with pytest.raises(IndexError):
        with_forward(forward, device)(images(device), torch.tensor([5]))
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled(device.type)


def test_sizes_that_change_may_be_rounded(device):
    def forward(self, x):
        y = self.stem(x)
        return self.inner(F.interpolate(y, size=(int(y.shape[2] * 1.5), y.shape[3] // 2 + 1)))

    model = with_forward(forward, device)
    for side in (8, 6, 10):
        assert_as_plain(model, images(device, side=side))
    assert program(model).regions and traces(model) == 2


def test_unusual_numbers_and_a_scripted_child(device):
    first, second = block(3, 8, stride=2), block(np.int64(8), np.int64(8), np.int64(3))
    first[0].stride = 1
    scripted = torch.jit.script(nn.Sequential(nn.Tanh()))
    model = zoo.accelerate(nn.Sequential(first, scripted, second)).to(device)
    assert_as_plain(model, images(device), calls=3)
    assert replays(first) == 1


def test_a_fault_of_the_planner_leaves_the_plain_model(device, monkeypatch):
    monkeypatch.setattr("zoo.fusion.program.make_plan", lambda _: 1 / 0)
    model = zoo.accelerate(block(3, 8)).to(device)
    assert_as_plain(model, images(device))
    assert "division by zero" in zoo.explain(model)


def test_one_image_without_a_batch(device):
    model = zoo.accelerate(nn.Sequential(nn.Conv2d(3, 5, 3), nn.ReLU(), nn.MaxPool2d(2))).to(device)
    assert_as_plain(model, images(device)[0])


def test_an_empty_batch(device):
    assert small(device).eval()(images(device, batch=0)).shape == (0, 5)


def test_a_lazy_layer(device):
    model = zoo.accelerate(nn.Sequential(*block(3, 6), nn.LazyConv2d(4, 1), nn.ReLU())).to(device)
    model(images(device))
    assert_as_plain(model, images(device), calls=4)
    assert "3 of 3" in zoo.explain(model)


def test_the_models_own_error_is_raised(device):
    model, x = zoo.create_model("shufflenet", width=0.5).to(device), images(device)
    with pytest.raises(ValueError, match=r"\(N, 3, H, W\), not \(3, 2, 8, 8\)"):
        model(x[:, :2])
    with torch.no_grad():
        actual = model.eval()(x)
        with kernels("reference"):
            close(actual, model(x))
