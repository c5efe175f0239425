"""What every image model does besides computing its peer's function."""

import pytest
import torch
from torch import nn

from tests.models.parity import (
    CLASSES,
    WITH_BN,
    WITHOUT_BN,
    model_pair,
    observe,
    on_the_gpu,
    unit_pair,
)
from zoo.bench.peers import build_peer
from zoo.errors import UserError
from zoo.models import build_model
from zoo.ops.checks.harness import relative_error
from zoo.ops.runtime.backend import cuda_math

every_model = pytest.mark.parametrize("name", sorted(WITH_BN + WITHOUT_BN))


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in sorted(WITH_BN + WITHOUT_BN)]
    + [(name, {"stem": "small"}) for name in ("googlenet", "googlenet_v2")],
)
def test_the_smallest_image_runs_and_a_smaller_one_is_refused(name, options):
    with torch.device("meta"):
        model = build_model(name, CLASSES, **options).eval()
        least = model.min_size
        assert model(torch.empty(2, 3, least, least)).shape == (2, CLASSES)
        for height, width in [(least - 1, 224), (224, least - 1)]:
            with pytest.raises(UserError, match=str(least)):
                model(torch.empty(2, 3, height, width))


@pytest.mark.parametrize("groups", [2, 4])
@pytest.mark.parametrize("width", [0.5, 1.5])
def test_a_width_that_the_groups_cannot_divide_is_refused(groups, width):
    with pytest.raises(UserError, match="groups"):
        build_model("shufflenet", groups=groups, width=width)


@every_model
def test_dropout_is_the_peers(name):
    with torch.device("meta"):
        ours, theirs = (
            [layer.p for layer in build(name).modules() if isinstance(layer, nn.Dropout)]
            for build in (build_model, build_peer)
        )
    assert ours == theirs


@pytest.mark.parametrize("name", WITHOUT_BN)
def test_initial_activations_suit_fp16(name):
    """With no BN to rescale them, they could overflow, or sink below fp16's normal numbers."""
    model, sizes = build_model(name, CLASSES).eval(), []
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.register_forward_hook(lambda _, __, y: sizes.append((y.std(), y.abs().max())))
    with torch.no_grad():
        model(torch.randn(2, 3, 72, 72))
    assert min(deviation for deviation, _ in sizes) > 1e-3
    assert max(largest for _, largest in sizes) < 1e3


@pytest.mark.gpu
@every_model
def test_the_first_fp16_step_is_finite(name):
    model = build_model(name, CLASSES).to("cuda", memory_format=torch.channels_last)
    with torch.autocast("cuda", torch.float16):
        logits = model(torch.randn(8, 3, 224, 224, device="cuda"))
        loss = nn.functional.cross_entropy(logits, torch.arange(8, device="cuda"))
    (64 * loss).backward()
    assert loss.isfinite()
    assert not [
        k
        for k, p in model.named_parameters()
        if not (p.grad.isfinite().all() and p.grad.any()) and p.dim() > 1
    ]


@on_the_gpu
@pytest.mark.parametrize("frozen", [False, True], ids=["train", "frozen"])
@pytest.mark.parametrize("name", WITH_BN)
def test_every_pass_gives_the_same_bits(name, frozen, kernel_device):
    """A race would show here, where the parity tests take the best of several draws."""
    on_gpu = kernel_device.type == "cuda"
    shape = (16, 3, 128, 128) if on_gpu else (2, 3, 40, 40)
    model = model_pair(name, "frozen" if frozen else "train", (2, 3, 64, 64))[0]
    model.to(kernel_device, memory_format=torch.channels_last)
    state = {key: value.clone() for key, value in model.state_dict().items()}
    images, passes = torch.randn(shape, device=kernel_device), []
    with cuda_math(tf32=False, autotune=False, deterministic=True):
        for _ in range(8 if on_gpu else 2):
            model.load_state_dict(state)
            model.zero_grad()
            passes.append(observe(model, images, torch.bfloat16))
    for later in passes[1:]:
        assert not [key for key, value in later.items() if not torch.equal(value, passes[0][key])]


def assert_compiles_whole(model, images, backend):
    state = {key: value.clone() for key, value in model.state_dict().items()}
    expected = observe(model, images, torch.float32)
    model.load_state_dict(state)
    model.zero_grad()
    torch.compiler.reset()
    model.compile(fullgraph=True, backend=backend)
    actual = observe(model, images, torch.float32)
    assert actual.keys() == expected.keys()
    errors = {key: relative_error(actual[key], value) for key, value in expected.items()}
    # One flipped ReLU moves the gradients by far more than rounding does.
    assert not {k: e for k, e in errors.items() if not e < (3e-2 if "gradient" in k else 1e-4)}


@on_the_gpu
def test_a_unit_compiles_whole_on_the_kernels(kernel_device):
    shape = (3, 24, 5, 6)
    unit = unit_pair(24, 48, 3, "train", shape)[0].to(kernel_device)
    with cuda_math(tf32=False, autotune=False):
        assert_compiles_whole(unit, torch.randn(shape, device=kernel_device), "aot_eager")


def assert_resnet_compiles_whole(device, backend):
    shape = (4, 3, 64, 64)
    model = model_pair("resnet18", "train", shape)[0].to(device, memory_format=torch.channels_last)
    with cuda_math(tf32=False, autotune=False):
        assert_compiles_whole(model, torch.randn(shape, device=device), backend)


@pytest.mark.slow
def test_a_model_compiles_whole():
    assert_resnet_compiles_whole("cpu", "eager")


@on_the_gpu
def test_a_model_compiles_whole_on_the_kernels(kernel_device):
    assert_resnet_compiles_whole(kernel_device, "inductor")
