"""What gets fused, and what `explain` says of it."""

from collections import Counter
from functools import cache

import pytest
import timm
import torch
import torchvision
from torch import nn

import zoo
from tests.fusion.plain import Small, block, close, images, replays, steps_of
from zoo.fusion.graph import name_of
from zoo.fusion.program import Program, compile_graph
from zoo.fusion.stock import _functional_graph, fixed_forward
from zoo.fusion.tracing import Inspector
from zoo.models import build_model, list_models
from zoo.ops import kernels
from zoo.ops.runtime.torch_private import call_as_written

IMAGE_MODELS = [name for name in list_models() if name != "qrnn"]


def traced(model, width):
    return Inspector(call_as_written, compile_graph)(model, torch.empty(2, width, 8, 8))[0]


def program_of(build, training=True):
    """From `torch.fx`, which gives these models Dynamo's graph in a fraction of its time."""
    with torch.device("meta"):
        model, x = build().train(training), torch.empty(2, 3, 231, 231)
    return Program(_functional_graph(model, x)[0])


def left_to_torch(found):
    nodes = [op.node for step in steps_of(found) if not step.name for op in step.covers]
    return {name_of(node) for node in (*nodes, *found.between)} - {""}


@cache
def ours(name):
    return program_of(lambda: build_model(name))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in IMAGE_MODELS),
        ("googlenet", {"aux_logits": True}),
        ("resnet18", {"frozen_bn": True}),
        ("shufflenet", {"groups": 8, "width": 2.0}),
        ("shufflenet_v2", {"width": 2.0}),
    ],
    ids=str,
)
def test_no_convolution_norm_or_pool_of_ours_is_left_unfused(name, options):
    found = program_of(lambda: build_model(name, **options)) if options else ours(name)
    assert left_to_torch(found) <= {"flatten", "linear", "dropout", "relu"}
    assert not found.cuts


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("googlenet", lambda: torchvision.models.googlenet(aux_logits=False, init_weights=False)),
        ("shufflenet_v2", torchvision.models.shufflenet_v2_x1_0),
        ("resnet50", torchvision.models.resnet50),
        ("resnet50", lambda: timm.create_model("resnet50")),
        ("vgg11", torchvision.models.vgg11),
    ],
)
def test_other_spellings_get_the_same_steps(name, build):
    def steps(found):
        return Counter((s.name, len(s.covers), len(s.writes)) for s in steps_of(found) if s.name)

    assert steps(program_of(build)) == steps(ours(name))


def test_a_stock_model_is_evaluated_without_dynamo(device):
    model = zoo.accelerate(nn.Sequential(block(3, 8), nn.Dropout(), block(8, 8))).to(device).eval()
    with torch.no_grad():
        forward = fixed_forward(model, images(device))
        for _ in range(4):
            actual = forward(x := images(device))
            with kernels("reference"):
                close(actual, model(x))
        assert replays(model) == 2 and not model._compiled_call_impl._traces
        model[0].register_forward_hook(lambda *_: None)
        assert fixed_forward(model, x) is model


def test_explain_gives_a_verdict_a_table_and_every_obstacle():
    dilated = [block(8, 8, dilation=2) for _ in range(6)]
    layers = [block(3, 8), nn.SiLU(), *dilated, nn.GroupNorm(2, 8), nn.Mish(), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers, nn.LayerNorm(106))
    assert zoo.explain(zoo.accelerate(model)).splitlines() == [
        "Sequential: 9 of 16 convolutions and norms are fused (56%). "
        "It will replay once a shape comes back.",
        "",
        "Kind            Calls  Fused  Runs in",
        "convolution         7      1  torch (6), a matrix kernel, chosen on the GPU (1)",
        "norm                9      8  chain (7), per-image norm (1), torch (1)",
        "activation          9      8  chain (8), torch (1)",
        "max pool            1      1  max pool (1)",
        "",
        "What stands in the way:",
        "- It is dilated:",
        "    *.* (6)",
        "- There is no kernel for mish:",
        "    9",
        "- It is not over the channels of permuted images, or over more than 2048:",
        "    11",
    ]


@pytest.mark.parametrize(
    "first",
    [
        lambda: nn.LazyConv2d(3, 1),
        lambda: nn.InstanceNorm2d(3),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Conv2d(5, 3, 1)),
    ],
)
def test_explain_finds_an_input_for_any_first_layer(first):
    assert "convolutions and norms" in zoo.explain(nn.Sequential(first(), block(3, 8)))


def test_explain_goes_on_to_the_parts_and_changes_nothing():
    class Branching(Small):
        def forward(self, x):
            return self.features(x) if x.sum() > 0 else x

    model = Branching()
    text = zoo.explain(model)
    assert text.startswith("Branching: 6 of 6 ") and "call zoo.accelerate" in text
    assert "if x.sum() > 0" in text and "Data-dependent" in text
    assert model.stem[1].num_batches_tracked == 0
