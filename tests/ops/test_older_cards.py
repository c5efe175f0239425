"""The paths of a T4, an A100 and an RTX 4090: on a newer GPU, and in the emulator."""

import itertools
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

from tests.ops.emulator import H100, MULTIPROCESSORS, emulate
from tests.ops.older_card import CARDS
from zoo import accelerate
from zoo.cli.step_check import CLASSES, check_step
from zoo.models.resnet import Bottleneck
from zoo.ops.checks import all_cases, harness
from zoo.ops.checks.convolutions import residual_case, stem_case
from zoo.ops.conv import pointwise, spatial, tiles
from zoo.ops.conv.choose import Engine, Epilogue, choose
from zoo.ops.conv.packing import Filters
from zoo.ops.image.layout import new_channels_last
from zoo.ops.image.pending import Pending
from zoo.ops.image.window import make_window
from zoo.ops.runtime import card
from zoo.ops.runtime.binding import Kernel
from zoo.ops.runtime.card import Card

CPU, HALF = torch.device("cpu"), torch.float16
every_card = pytest.mark.parametrize("name", CARDS)


@every_card
@pytest.mark.gpu
@pytest.mark.slow
def test_the_ops_and_a_graphed_step_on_a_newer_gpu(name):
    real = card.of(torch.device("cuda"))
    if real.architecture <= CARDS[name][0] or real.shared_bytes < CARDS[name][1]:
        pytest.skip("needs a newer GPU, with as much shared memory")
    command = [sys.executable, "-m", "tests.ops.older_card", name, "zoo", "doctor"]
    doctor = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert doctor.returncode == 0, doctor.stdout + doctor.stderr
    assert "resnet18_step" in doctor.stdout and "Every kernel agrees" in doctor.stdout


@pytest.fixture
def launched(emulated, name, monkeypatch):
    """Emulates the card `name`, which refuses a launch that does not fit, and counts them."""
    architecture, shared_bytes = (CARDS | {"H100": (90, H100.shared_bytes)})[name]
    run, counts = Kernel._run, Counter()
    monkeypatch.setattr(
        Kernel, "_run", lambda kernel, *call: counts.update([kernel._name]) or run(kernel, *call)
    )
    with emulate(Card(architecture, MULTIPROCESSORS, shared_bytes)):
        yield counts


def maps(channels, size=(1, 1), images=1):
    return new_channels_last((images, channels, *size), HALF, CPU).zero_()


def engines(inputs, outputs, size, taps=1, images=128):
    x = torch.zeros((), dtype=HALF).expand(images, inputs, size, size)
    weight = torch.empty(outputs, inputs, taps, taps, requires_grad=True)
    filters = Filters((weight,), padding=(taps // 2,) * 2)
    return choose(Pending(x, inputs), filters, Epilogue.MOMENTS)[:2]


@every_card
def test_a_kernel_is_taken_only_where_it_runs_and_moves_fewer_bytes(name, launched):
    ours = name != "T4"
    assert (engines(3, 64, 224, taps=3)[0] is Engine.STEM) == ours
    assert (engines(64, 64, 56) == (Engine.POINTWISE,) * 2) == ours
    assert engines(64, 64, 56, taps=3) == (Engine.CUDNN,) * 2
    # Most of the bytes are the input's, or those of the weight gradient's partial sums.
    assert engines(1024, 64, 14) == (Engine.CUBLAS,) * 2
    assert engines(128, 128, 7, images=1)[1] is Engine.CUBLAS


@pytest.mark.parametrize("name", ["A100", "RTX4090", "H100"])
@harness.as_a_large_batch()
def test_every_tiling_fits(launched):
    forwards, backwards = {}, {}
    widths, flags = [8, 64, 72, 128, 136, 192, 232, 256, 264, 512, 1024], [False, True]
    for size, inputs, outputs, adds in itertools.product([1, 99], widths, widths, flags):
        x = torch.zeros((), dtype=HALF).expand(1, inputs, size, size)
        forward, backward = tiles.tilings(tiles.Layer(x, outputs, True, False, True, True, adds))
        if forward:
            chunks = min(forward.stages, -(-inputs // 64))
            forwards[*forward.tile, forward.stages, chunks, adds and bool(backward)] = forward
        if backward:
            backwards[*backward.tile,] = backward
    for (*_, chunks, adds), tiling in forwards.items():
        x = maps(64 * chunks)
        pending = {"addend": x, "affine": torch.zeros(4, x.shape[1])} if adds else {}
        pointwise.forward(x, maps(x.shape[1], images=8), tiling._replace(partials=1), **pending)
    x = maps(8)
    for tiling in backwards.values():
        pointwise.backward(x, x, maps(8, images=8), tiling._replace(partials=1), None, y=x)
    assert launched["pointwise_forward"] >= 10 and launched["pointwise_backward"] >= 2


@pytest.mark.parametrize(
    ("name", "case", "kernel"),
    [
        ("RTX4090", residual_case(228, 116, (3, 7)), "pointwise_backward"),
        ("RTX4090", residual_case(72, 20, (5, 15)), "pointwise_backward"),
        ("A100", residual_case(100, 140, (3, 7)), "pointwise_backward"),
        ("RTX4090", stem_case((52, 3, 7, 7), 2, (5, 36), "train", None), "stem_backward"),
        (
            "A100",
            stem_case((20, 3, 3, 3), 2, (9, 36), "eval", make_window(3, 2, 1, False)),
            "stem_backward",
        ),
    ],
    ids=str,
)
def test_the_small_tiles_and_the_stem_without_stmatrix_match_float64(launched, case, kernel):
    harness.check_values(case, CPU, HALF)
    assert launched[kernel]


@pytest.mark.parametrize("name", ["RTX4090"])
def test_a_launch_that_the_card_cannot_run_is_an_error(launched):
    x, weight = maps(8), maps(8, images=8)
    with pytest.raises(RuntimeError, match="invalid configuration"):
        pointwise.forward(x, weight, tiles.Tiling([128, 256, 256, 1], 1))
    with pytest.raises(RuntimeError, match="no such tile"):
        pointwise.forward(x, weight, tiles.Tiling([16, 16, 256, 1], 1))
    with pytest.raises(RuntimeError, match="only float16 and bfloat16"):
        pointwise.forward(x.float(), weight.float(), tiles.Tiling([64, 128, 256, 2], 1))
    small = tiles.Tiling([64, 128, 256, 2], 1)
    with emulate(Card(75, 2, 64 << 10)), pytest.raises(RuntimeError, match="trapped"):
        pointwise.forward(x, weight, small)
    with emulate(Card(100, 2, 227 << 10)), pytest.raises(RuntimeError, match="trapped"):
        spatial.convolve(x, maps(8, (3, 3), images=8))


@every_card
@pytest.mark.slow
def test_every_case_and_a_step_in_the_emulator(name, launched):
    for case in all_cases():
        harness.check_values(case, CPU, HALF)
    launched.clear()

    def build():
        first = torch.nn.Conv2d(3, 16, 3, 2, 1), torch.nn.BatchNorm2d(16), torch.nn.ReLU()
        blocks = Bottleneck(16, 32, 1), Bottleneck(128, 32, 1)
        head = torch.nn.Flatten(), torch.nn.Linear(128 * 16, CLASSES)
        return accelerate(torch.nn.Sequential(*first, *blocks, *head))

    check_step(build, CPU, HALF, shape=(4, 3, 8, 8))
    assert bool(launched["stem_backward"]) == bool(launched["pointwise_backward"]) == (name != "T4")
