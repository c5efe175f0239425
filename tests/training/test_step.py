"""The step against a plain PyTorch loop, and graphed against ungraphed."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from zoo.training.distributed import Ranks
from zoo.training.meter import Diverged
from zoo.training.optimizer import build_optimizer, learning_rate, set_learning_rate
from zoo.training.recipe import Optim, Recipe
from zoo.training.step import TrainStep

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SGD = Optim("sgd", lr=0.1, weight_decay=0.01)
ADAMW = Optim("adamw", lr=0.01, weight_decay=0.1)
MUON = Optim("muon", lr=0.003, weight_decay=0.1)
RECIPES = {
    "sgd": Recipe(SGD),
    "adamw": Recipe(ADAMW),
    "muon": Recipe(MUON),
    "fp16-muon": Recipe(MUON, dtype=torch.float16, accumulate=2, clip=0.5),
    "clipped": Recipe(Optim("sgd", lr=1.0, momentum=0), clip=0.05),
    "accumulated": Recipe(SGD, accumulate=2, clip=0.5),
    "bf16": Recipe(ADAMW, dtype=torch.bfloat16),
    "fp16": Recipe(SGD, dtype=torch.float16),
    "fp16-accumulated": Recipe(ADAMW, dtype=torch.float16, accumulate=2, clip=0.5),
}
# Five epochs, each with a short last batch, so that both shapes are captured and replayed.
SIZES = [8, 8, 8, 3] * 5


@pytest.fixture(autouse=True)
def exact_cudnn():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


def network(device):
    layers = [nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Dropout(0.2), nn.Linear(8 * 16, 5))
    return model.to(device, memory_format=torch.channels_last)


def batches(device):
    images = [torch.randn(n, 6, 6, 3, device=device).permute(0, 3, 1, 2) for n in SIZES]
    return [(x, torch.randint(5, (len(x),), device=device)) for x in images]


def make_step(model, recipe):
    def loss(images, labels):
        value = F.cross_entropy(model(images).float(), labels)
        return value, {"loss": value}

    optimizer = build_optimizer(list(model.parameters()), (), recipe.optim)
    set_learning_rate(optimizer, recipe.optim.lr)
    return TrainStep(loss, optimizer, recipe, Ranks()), optimizer


def fit(model, data, recipe, scale=None):
    step, optimizer = make_step(model, recipe)
    if scale:
        step.load_state_dict({"scale": scale, "good_steps": 0})
    for index, batch in enumerate(data):
        torch.manual_seed(index)
        rate = learning_rate(recipe.optim, index // recipe.accumulate, len(data))
        set_learning_rate(optimizer, rate)
        step(batch, update=(index + 1) % recipe.accumulate == 0)
    return step


def fit_plainly(model, data, recipe, scale):
    optim, device = recipe.optim, data[0][0].device.type
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=optim.weight_decay)
    if optim.name == "sgd":
        optimizer = torch.optim.SGD(
            groups, momentum=optim.momentum, weight_decay=optim.weight_decay
        )
    scaler = torch.amp.GradScaler(device, scale, enabled=recipe.dtype == torch.float16)
    for update, first in enumerate(range(0, len(data), recipe.accumulate)):
        joined = data[first : first + recipe.accumulate]
        for index, (images, labels) in enumerate(joined, first):
            torch.manual_seed(index)
            with torch.autocast(device, torch.float16, enabled=recipe.dtype == torch.float16):
                loss = F.cross_entropy(model(images).float(), labels)
            scaler.scale(loss * len(labels) / sum(len(y) for _, y in joined)).backward()
        scaler.unscale_(optimizer)
        if recipe.clip:
            nn.utils.clip_grad_norm_(model.parameters(), recipe.clip)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(optim, update, len(data))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return scaler


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["sgd", "adamw", "clipped", "accumulated", "fp16"])
def test_matches_a_plain_loop(device, name):
    recipe, model, data = RECIPES[name], network(device), batches(device)
    expected = copy.deepcopy(model)
    # At this scale the first updates overflow, and must be skipped.
    step = fit(model, data, recipe, scale=2.0**22)
    scaler = fit_plainly(expected, data, recipe, scale=2.0**22)
    tolerance = 5e-3 if name == "fp16" else 1e-4
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=tolerance)
    if name == "fp16":
        assert step.state_dict()["scale"] == scaler.get_scale() < 2.0**22


@pytest.mark.gpu
@pytest.mark.parametrize("name", RECIPES)
def test_graphed_equals_ungraphed(name):
    recipe, model, data = RECIPES[name], network("cuda"), batches("cuda")
    expected = copy.deepcopy(model)
    graphed = fit(model, data, recipe, scale=2.0**22)
    eager = fit(expected, data, Recipe(**vars(recipe) | {"cuda_graph": False}), scale=2.0**22)
    assert (graphed.graph_count, eager.graph_count) == (2 + (recipe.accumulate > 1), 0)
    assert model[1].num_batches_tracked == len(data)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert graphed.state_dict() == eager.state_dict()
    figures = [step.meter.take(1, running=False).figures() for step in (graphed, eager)]
    assert figures[0]["loss"] == figures[1]["loss"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["adamw", "muon", "fp16-accumulated"])
def test_a_replayed_step_never_waits_for_the_gpu(name):
    batch = batches("cuda")[0]
    step, optimizer = make_step(network("cuda"), RECIPES[name])
    for _ in range(4):
        step(batch, update=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        set_learning_rate(optimizer, 0.001)
        step(batch, update=True)
        reading = step.meter.take(5, running=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert reading.figures()["throughput"] > 0


def test_figures_are_means_over_samples():
    model, data = network("cpu").eval(), batches("cpu")[:4]
    step = fit(model, data, Recipe(Optim(lr=0), accumulate=4))
    images, labels = map(torch.cat, zip(*data, strict=True))
    loss = F.cross_entropy(model(images), labels)
    norm = nn.utils.get_total_norm(torch.autograd.grad(loss, list(model.parameters())))
    figures = step.meter.take(1, running=False).figures()
    assert figures["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert figures["grad_norm"] == pytest.approx(norm.item(), rel=1e-5)


def test_a_nan_batch_changes_no_parameter():
    model, (images, labels) = network("cpu"), batches("cpu")[0]
    before = copy.deepcopy(dict(model.named_parameters()))
    step = fit(model, [(images * torch.nan, labels)], RECIPES["adamw"])
    torch.testing.assert_close(dict(model.named_parameters()), before, rtol=0, atol=0)
    with pytest.raises(Diverged, match="the loss"):
        step.meter.take(1, running=False).figures()


def test_rates_and_decay_by_group():
    model = network("cpu")
    optim = Optim(weight_decay=0.5, backbone_lr_scale=0.25)
    optimizer = build_optimizer(list(model.parameters()), model[:2].parameters(), optim)
    set_learning_rate(optimizer, 2.0)
    found = {p: (g["lr"], g["weight_decay"]) for g in optimizer.param_groups for p in g["params"]}
    assert [found[p] for p in model.parameters()] == [
        (0.5, 0.5),
        (0.5, 0),
        (0.5, 0),
        (2, 0.5),
        (2, 0),
    ]


def test_the_schedule_warms_up_and_then_decays():
    rates = [learning_rate(Optim(lr=1.0, warmup=0.2), step, 20) for step in range(20)]
    assert rates[:5] == pytest.approx([0.2, 0.4, 0.6, 0.8, 1.0])
    assert rates[12] == pytest.approx(0.5)
    assert 0 < rates[-1] < 0.01
    assert learning_rate(Optim(lr=1.0, warmup=0.9), 0, 1) == 1.0


def test_the_step_schedule_drops_at_its_milestones():
    optim = Optim(lr=1.0, schedule="step", milestones=[0.5, 0.8], gamma=0.5)
    assert [learning_rate(optim, step, 10) for step in range(10)] == [1] * 5 + [0.5] * 3 + [
        0.25
    ] * 2
    thirds = [learning_rate(Optim(schedule="step"), step, 90) for step in (29, 30, 59, 60)]
    assert thirds == pytest.approx([0.1, 0.01, 0.01, 0.001])


@pytest.mark.parametrize("device", DEVICES)
def test_an_unused_parameter_does_not_decay_under_accumulation(device):
    model = network(device)
    model.spare = nn.Parameter(torch.ones(4, device=device))
    step, _ = make_step(model, Recipe(SGD, accumulate=2))
    before = model[0].weight.detach().clone()
    for index, batch in enumerate(batches(device)):
        step(batch, update=index % 2 == 1)
    assert model.spare.eq(1).all() and not torch.equal(model[0].weight, before)
