from functools import partial

import pytest
import torch
from torch import nn

from zoo import ops
from zoo.cli import doctor, main
from zoo.cli.step_check import CLASSES, check_step
from zoo.errors import UserError
from zoo.layers import ShuffleNetUnit
from zoo.ops.checks.harness import Case, CheckFailed, check_values
from zoo.ops.runtime.backend import use_kernels


def case(function):
    return partial(check_values, Case("shuffle", function, lambda: [torch.randn(2, 6, 3, 3)]))


class Spoiled(nn.Module):
    """On the kernels' path, the gradient that passes through is scaled by `factor()`."""

    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        if use_kernels(x):
            x.register_hook(lambda gradient: gradient * self.factor())
        return x


def check_small_step(device, factor):
    def build():
        head = nn.Flatten(), nn.Linear(48 * 4 * 4, CLASSES)
        return nn.Sequential(ShuffleNetUnit(48, 48), Spoiled(factor), *head)

    return check_step(build, device, torch.float32, shape=(4, 48, 4, 4))


def test_without_a_gpu_it_reports_the_toolchain(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["doctor"]) == 0
    shown = capsys.readouterr().out
    assert torch.__version__ in shown and "nvcc" in shown and "no GPU" in shown


def test_a_mistyped_op_is_refused(capsys):
    assert main(["doctor", "op=forgetmult"]) == 1
    assert "Did you mean forget_mult" in capsys.readouterr().err


def test_a_wrong_kernel_is_named_and_the_rest_are_still_checked(kernel_device, capsys):
    cases = {
        "wrong": [case(lambda x: ops.channel_shuffle(x, 2 if use_kernels(x) else 3))],
        "right": [case(lambda x: ops.channel_shuffle(x, 3))],
    }
    with pytest.raises(UserError, match="1 of the checks failed"):
        doctor.run_checks(cases, kernel_device, [torch.float32])
    _, wrong, right, *_ = capsys.readouterr().out.splitlines()
    assert (wrong.split(), right.split()) == (["wrong", "FAILED"], ["right", "0.0e+00"])


def test_a_dropped_family_fails_the_whole(capsys):
    with pytest.raises(UserError, match="1 of the checks failed"):
        rows = {"right": [lambda *_: 0.0]}
        doctor.run_checks(rows, torch.device("cpu"), [torch.float32], ["The stem kernels failed"])
    assert "The stem kernels failed" in capsys.readouterr().out


def test_a_right_step_passes_and_a_wrong_gradient_is_named(kernel_device):
    assert check_small_step(kernel_device, lambda: 1) < 1e-3
    with pytest.raises(CheckFailed, match=r"the gradients of 0\..* are off by"):
        check_small_step(kernel_device, lambda: 1.1)


@pytest.mark.gpu
def test_a_step_that_is_slightly_off_only_in_a_graph_fails():
    with pytest.raises(CheckFailed, match="differ between a graph and plain calls"):
        check_small_step(
            torch.device("cuda"), lambda: 1 + 1e-4 * torch.cuda.is_current_stream_capturing()
        )


@pytest.mark.gpu
def test_on_a_gpu_every_kernel_agrees(capsys):
    assert main(["doctor"]) == 0, capsys.readouterr()
    shown = capsys.readouterr().out
    assert "resnet18_step" in shown and "Every kernel agrees" in shown
