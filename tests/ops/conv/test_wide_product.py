"""Where torch refuses `mm(out_dtype=float32)`, the sums are still in float32."""

import pytest
import torch

from zoo.ops.conv import dense
from zoo.ops.conv.convolution import convolve
from zoo.ops.conv.packing import Filters
from zoo.ops.image.pending import Pending

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture
def float16_sums():
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    yield
    torch.backends.cuda.matmul.allow_fp16_accumulation = False


def assert_sums_in_float32(device, dtype):
    # 4,097 times 32 is past float16's range, and between two values of bfloat16.
    a = torch.full((8, 4097), 32, device=device, dtype=dtype)
    with torch.autocast(device, dtype):
        sums = dense.wide_product(a, torch.ones_like(a).T)
    assert sums.dtype == torch.float32 and sums.unique().tolist() == [4097 * 32]


@pytest.mark.usefixtures("float16_sums")
def test_under_fp16_accumulation(device):
    assert_sums_in_float32(device, torch.float16)


def test_bfloat16_before_sm_80(device, monkeypatch):
    monkeypatch.setattr(dense, "_lacks_bfloat16", lambda _: True)
    assert_sums_in_float32(device, torch.bfloat16)


@pytest.mark.usefixtures("float16_sums")
def test_a_pointwise_convolution_ignores_fp16_accumulation(device):
    assert dense.has_products(torch.bfloat16)
    assert not dense.has_products(torch.float16)
    x = torch.ones(2, 4096, 2, 2, device=device, dtype=torch.float16)
    y = convolve(Pending(x, 4096), Filters((x.new_full((8, 4096, 1, 1), 1 + 2**-9),))).x
    assert y.unique().tolist() == [4104]
