"""The kernels that one training step of each model launches. No change may add to them unseen."""

from collections import Counter

import pytest
import torch

from zoo.fusion.program import Program
from zoo.fusion.replay.policy import direct_launches
from zoo.fusion.stock import _functional_graph
from zoo.models import build_model
from zoo.ops.conv import spatial
from zoo.ops.runtime.binding import Kernel

# At 64 px in bf16, on the paths of an H100 with a large batch.
LAUNCHES = {
    ("googlenet", False): 205,
    ("googlenet_v1", False): 182,
    ("resnet18", False): 143,
    ("resnet50", False): 350,
    ("resnet50", True): 179,
    ("shufflenet", False): 277,
    ("shufflenet_v2", False): 312,
}


@pytest.mark.parametrize(("name", "frozen"), LAUNCHES)
def test_a_step_takes_so_many_launches(name, frozen, emulated, monkeypatch):
    launched = Counter()
    monkeypatch.setattr(Kernel, "_run", lambda kernel, *_: launched.update([kernel._name]))
    monkeypatch.setattr(spatial, "FEWEST_PIXELS", 0)
    with torch.device("meta"):
        model = build_model(name, 10, frozen_bn=frozen).to(memory_format=torch.channels_last)
    model.to_empty(device="cpu")
    x = torch.zeros(2, 64, 64, 3, dtype=torch.bfloat16).permute(0, 3, 1, 2)
    with direct_launches(), torch.autocast("cpu", torch.bfloat16):
        graph, tensors = _functional_graph(model, x)
        y = Program(graph)(x, *tensors)
    y.float().sum().backward()
    assert launched.total() == LAUNCHES[name, frozen], launched
