"""Logits, gradients and running statistics match the plain PyTorch peers'."""

import pytest
import torch

from tests.models.parity import (
    EVERY_FORM,
    FORMS,
    SHUFFLENET_OPTIONS,
    assert_as_accurate,
    assert_same_in_float64,
    model_pair,
    unit_pair,
)
from zoo.bench.machine import DTYPES

GPU = torch.device("cuda")
VARIANTS = [("shufflenet", options) for options in SHUFFLENET_OPTIONS]
VARIANTS += [("shufflenet_v2", {"width": width}) for width in (0.5, 1.5, 2.0)]
PRETRAINED_GOOGLENET = {"aux_logits": True, "transform_input": True}
UNITS = [(24, 48, 3), (48, 48, 3), (16, 32, 1)]

every_precision = pytest.mark.parametrize("precision", DTYPES)


def images(name, batch, side):
    side = {"alexnet": side + 35, "overfeat": side + 43}.get(name, side)
    return (batch, 3, side, side + 4)


def describe(value):
    return ",".join(f"{k}={v}" for k, v in value.items()) if isinstance(value, dict) else None


@pytest.mark.parametrize(("name", "form"), EVERY_FORM)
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


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("name", "form"), EVERY_FORM)
def test_every_model_on_the_emulator(name, form, precision, emulated):
    shape = images(name, 2, 33)
    assert_as_accurate(*model_pair(name, form, shape), shape, emulated, DTYPES[precision])


@pytest.mark.gpu
@every_precision
@pytest.mark.parametrize(("name", "form"), EVERY_FORM)
def test_model_on_the_gpu(name, form, precision):
    shape = images(name, 6, 64)
    assert_as_accurate(*model_pair(name, form, shape), shape, GPU, DTYPES[precision])


@pytest.mark.gpu
@pytest.mark.parametrize(("form", "precision"), [("train", "fp32"), ("frozen", "bf16")])
@pytest.mark.parametrize(("name", "options"), VARIANTS, ids=describe)
def test_every_shufflenet_on_the_gpu(name, options, form, precision):
    shape = images(name, 4, 64)
    assert_as_accurate(*model_pair(name, form, shape, **options), shape, GPU, DTYPES[precision])


@pytest.mark.gpu
def test_googlenet_with_its_heads_at_full_size_on_the_gpu():
    shape = (3, 3, 224, 224)
    pair = model_pair("googlenet", "train", shape, **PRETRAINED_GOOGLENET)
    assert_as_accurate(*pair, shape, GPU, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["alexnet", "googlenet", "resnet18", "shufflenet_v2"])
def test_odd_nchw_images_and_their_gradient_on_the_gpu(name):
    shape = images(name, 3, 61)
    pair = model_pair(name, "train", shape)
    assert_as_accurate(*pair, shape, GPU, torch.float32, torch.contiguous_format, True)


@pytest.mark.gpu
@every_precision
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_the_benchmarked_unit_on_the_gpu(layout, precision):
    shape = (2, 240, 28, 28)
    pair = unit_pair(240, 480, 3, "train", shape)
    assert_as_accurate(*pair, shape, GPU, DTYPES[precision], layout, input_gradient=True)
