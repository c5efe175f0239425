"""The kernels that one training step of each model launches. No change may add to them unseen."""

from collections import Counter

import pytest
import torch

from zoo.fusion.program import Program
from zoo.fusion.replay.policy import direct_launches
from zoo.fusion.stock import _functional_graph
from zoo.models import build_model
from zoo.ops.conv import low_latency_tiles, spatial
from zoo.ops.runtime import card
from zoo.ops.runtime.binding import Kernel

# At 64 px in bf16, on the paths of an H100 with a large batch.
LAUNCHES = {
    ("googlenet", False): 205,
    ("googlenet_v1", False): 133,
    ("resnet18", False): 143,
    ("resnet50", False): 346,
    ("resnet50", True): 76,
    ("shufflenet", False): 277,
    ("shufflenet_v2", False): 312,
}


@pytest.fixture
def launched(emulated, monkeypatch):
    counts = Counter()
    monkeypatch.setattr(Kernel, "_run", lambda kernel, *_: counts.update([kernel._name]))
    return counts


def forward(name, images, training, frozen=False):
    with torch.device("meta"):
        model = build_model(name, 10, frozen_bn=frozen).to(memory_format=torch.channels_last)
    model.to_empty(device="cpu").train(training)
    x = torch.zeros(images, 64, 64, 3, dtype=torch.bfloat16).permute(0, 3, 1, 2)
    with direct_launches(), torch.autocast("cpu", torch.bfloat16):
        graph, tensors = _functional_graph(model, x)
        return Program(graph)(x, *tensors)


@pytest.mark.parametrize(("name", "frozen"), LAUNCHES)
def test_a_step_takes_so_many_launches(name, frozen, launched, monkeypatch):
    monkeypatch.setattr(spatial, "FEWEST_PIXELS", 0)
    forward(name, 2, True, frozen).float().sum().backward()
    assert launched.total() == LAUNCHES[name, frozen], launched


@torch.no_grad()
def test_an_evaluation_of_resnet50_folds_and_packs_in_four(launched, monkeypatch):
    monkeypatch.setattr(low_latency_tiles, "MOST_PIXELS", 0)
    forward("resnet50", 1, False)
    assert launched == {"fixed_norms": 1, "pack_all": 3, "stem_forward": 1, "avg_pool": 1}


@torch.no_grad()
def test_with_few_pixels_it_packs_nothing(launched, monkeypatch):
    monkeypatch.setattr(card, "of", lambda _: card.Card(90, 132, 227 << 10))
    forward("resnet50", 1, False)
    assert launched == {"fixed_norms": 1, "stem_forward": 1, "low_latency": 52, "avg_pool": 1}
