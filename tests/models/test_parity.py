"""Logits, gradients and running statistics match the plain PyTorch peers'."""

from itertools import product

import pytest
import torch

from tests.models.parity import (
    FORMS,
    SHUFFLENET_OPTIONS,
    WITH_BN,
    WITHOUT_BN,
    assert_as_accurate,
    assert_same_in_float64,
    model_pair,
    on_the_gpu,
    unit_pair,
)
from zoo.bench.machine import DTYPES

VARIANTS = [("shufflenet", options) for options in SHUFFLENET_OPTIONS]
VARIANTS += [("shufflenet_v2", {"width": width}) for width in (0.5, 1.5, 2.0)]
PRETRAINED_GOOGLENET = {"aux_logits": True, "transform_input": True}
UNITS = [(24, 48, 3), (48, 48, 3), (16, 32, 1)]

every_precision = pytest.mark.parametrize("precision", DTYPES)


def images(name, batch, side):
    """Some networks need more: BN over a handful of values amplifies rounding without bound."""
    side += {"alexnet": 35, "googlenet": 15, "overfeat": 43}.get(name, 0)
    return (batch, 3, side, side + 4)


def describe(value):
    return ",".join(f"{k}={v}" for k, v in value.items()) if isinstance(value, dict) else None


@pytest.mark.parametrize(
    ("name", "form"), [*product(WITH_BN, FORMS), *product(WITHOUT_BN, ["train"])]
)
def test_model_on_the_cpu(name, form):
    shape = images(name, 2, 33)
    assert_same_in_float64(*model_pair(name, form, shape), shape)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("shufflenet", {"groups": 1, "width": 0.5}),
        ("shufflenet", {"groups": 2}),
        ("shufflenet", {"groups": 8, "width": 0.5}),
        ("shufflenet_v2", {"width": 0.5}),
        ("googlenet", PRETRAINED_GOOGLENET),
    ],
    ids=describe,
)
def test_options_on_the_cpu(name, options):
    shape = images(name, 2, 33)
    assert_same_in_float64(*model_pair(name, "train", shape, **options), shape)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("widths", UNITS, ids=str)
def test_unit_on_the_cpu(widths, form):
    shape = (3, widths[0], 5, 6)
    assert_same_in_float64(*unit_pair(*widths, form, shape), shape)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("widths", UNITS, ids=str)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_unit_on_the_kernels(widths, form, precision, kernel_device):
    shape = (3, widths[0], 5, 6)
    pair = unit_pair(*widths, form, shape)
    assert_as_accurate(*pair, shape, kernel_device, DTYPES[precision], input_gradient=True)


@pytest.mark.parametrize(
    ("name", "form", "options"),
    [
        ("alexnet", "train", {}),
        ("googlenet", "train", {}),
        ("resnet18", "frozen", {}),
        ("shufflenet", "train", {"width": 0.5}),
        ("shufflenet_v2", "eval", {}),
    ],
    ids=describe,
)
def test_model_on_the_emulator(name, form, options, emulated):
    shape = images(name, 2, 33)
    assert_as_accurate(*model_pair(name, form, shape, **options), shape, emulated, torch.float32)


def test_a_small_fault_would_be_caught():
    shape = (3, 24, 5, 6)
    ours, peer = unit_pair(24, 48, 3, "train", shape)
    ours.bn2.momentum *= 1.01
    with pytest.raises(AssertionError, match=r"bn2\.running_var"):
        assert_as_accurate(ours, peer, shape, torch.device("cpu"), torch.float32)


@on_the_gpu
@pytest.mark.parametrize(
    ("name", "form", "precision"),
    [
        *product(WITH_BN + WITHOUT_BN, ["train"], DTYPES),
        *product([*WITH_BN, "alexnet"], ["eval"], ["bf16"]),
        *product(WITH_BN, ["frozen"], ["fp32"]),
        *product(["resnet18", "resnet50"], ["frozen"], ["bf16", "fp16"]),
    ],
)
def test_every_model(name, form, precision, kernel_device):
    shape = images(name, 6, 64)
    assert_as_accurate(*model_pair(name, form, shape), shape, kernel_device, DTYPES[precision])


@on_the_gpu
@pytest.mark.parametrize(("name", "options"), VARIANTS, ids=describe)
def test_every_shufflenet(name, options, kernel_device):
    shape = images(name, 4, 64)
    pair = model_pair(name, "train", shape, **options)
    assert_as_accurate(*pair, shape, kernel_device, torch.float32)


@on_the_gpu
def test_googlenet_with_its_heads_at_full_size(kernel_device):
    shape = (3, 3, 224, 224)
    pair = model_pair("googlenet", "train", shape, **PRETRAINED_GOOGLENET)
    assert_as_accurate(*pair, shape, kernel_device, torch.float32)


@on_the_gpu
@pytest.mark.parametrize("name", ["alexnet", "resnet18", "shufflenet_v2"])
def test_odd_nchw_images_and_their_gradient(name, kernel_device):
    shape = images(name, 3, 61)
    pair = model_pair(name, "train", shape)
    assert_as_accurate(*pair, shape, kernel_device, torch.float32, torch.contiguous_format, True)


@on_the_gpu
@every_precision
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_the_benchmarked_unit(layout, precision, kernel_device):
    shape = (2, 240, 28, 28)
    pair = unit_pair(240, 480, 3, "train", shape)
    assert_as_accurate(*pair, shape, kernel_device, DTYPES[precision], layout, input_gradient=True)
