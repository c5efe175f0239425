from contextlib import contextmanager, nullcontext

import pytest
import torch

from tests.fusion.taped import taped
from zoo.ops.runtime.backend import cuda_math

aten = torch.ops.aten


@pytest.fixture
def device(kernel_device):
    """A device on which the kernels run and graphs are replayed, with repeatable sums."""
    with (
        taped() if kernel_device.type == "cpu" else nullcontext(),
        cuda_math(tf32=False, autotune=False, deterministic=True),
    ):
        yield kernel_device


@contextmanager
def _in_float32(ops):
    """Autocast runs these ops in float32 on a CPU too, as it does on a GPU."""

    def widened(op):
        def run(*args):
            with torch.autocast("cpu", enabled=False):
                return op(*[x.float() if torch.is_tensor(x) else x for x in args])

        return run

    with torch.library._scoped_library("aten", "IMPL") as library:
        for op in ops:
            library.impl(op, widened(op), "AutocastCPU")
        yield


@pytest.fixture
def norms_in_float32():
    with _in_float32([aten.group_norm.default, aten.layer_norm.default]):
        yield


@pytest.fixture
def upsampling_in_float32():
    ops = (aten.upsample_nearest2d, aten._upsample_nearest_exact2d, aten.upsample_bilinear2d)
    with _in_float32([op.default for op in (*ops, aten.upsample_bicubic2d)]):
        yield
