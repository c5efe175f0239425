from contextlib import nullcontext

import pytest
import torch

from tests.fusion.taped import taped
from zoo.ops.runtime.backend import cuda_math


@pytest.fixture
def device(kernel_device):
    """A device on which the kernels run and graphs are replayed, with repeatable sums."""
    with (
        taped() if kernel_device.type == "cpu" else nullcontext(),
        cuda_math(tf32=False, autotune=False, deterministic=True),
    ):
        yield kernel_device


@pytest.fixture
def norms_in_float32():
    """Autocast runs GroupNorm and LayerNorm in float32 on a CPU too, as it does on a GPU."""

    def widened(function):
        def run(*args):
            with torch.autocast("cpu", enabled=False):
                return function(*[x.float() if torch.is_tensor(x) else x for x in args])

        return run

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in ("group_norm", "layer_norm"):
            library.impl(name, widened(getattr(torch, name)), "AutocastCPU")
        yield
