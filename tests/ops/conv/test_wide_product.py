"""The libraries' products are right where they lack a kernel, or have a faulty one."""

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


@pytest.mark.parametrize("adds", [False, True])
def test_a_rectified_convolution_in_bfloat16_before_sm_80(device, adds, monkeypatch):
    monkeypatch.setattr(dense, "_lacks_bfloat16", lambda _: True)
    monkeypatch.delattr(torch, "cudnn_convolution_relu")
    monkeypatch.delattr(torch, "cudnn_convolution_add_relu")
    shapes = (2, 8, 5, 5), (16,), (2, 16, 3, 3), (16, 8, 3, 3)
    x, bias, residual, weight = (torch.randint(-2, 3, shape).double() for shape in shapes)
    expected = (torch.conv2d(x, weight, bias, 2, 1) + adds * residual).relu()
    x, bias, residual, weight = (t.to(device, torch.bfloat16) for t in (x, bias, residual, weight))
    y = dense.convolution_relu(x, bias, residual if adds else None, weight, [2, 2], [1, 1])
    assert y.dtype == torch.bfloat16 and torch.equal(y.cpu().double(), expected)


@pytest.fixture
def products(device, monkeypatch):
    """The depths of the 16-bit products. On a CPU each has cuBLAS's fault if it can."""
    depths, real = [], torch.mm

    def mm(a, b, out_dtype):
        depths.append(len(b))
        if device == "cuda":
            return real(a, b, out_dtype=out_dtype)
        blocks, rest = divmod(len(b), 64)
        drops = any(blocks % parts == 0 for parts in range(rest + 1, blocks + 1))
        kept = len(b) - rest * drops
        return a[:, :kept].to(out_dtype) @ b[:kept].to(out_dtype)

    monkeypatch.setattr(torch, "mm", mm)
    return depths


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_matrices_of_ones_give_the_number_of_rows(device, dtype, products):
    sides = [(512, 128), (128, 128), (64, 256), (1, 8)] if device == "cuda" else [(8, 16)]
    near_blocks = [64 * blocks + rest for blocks in range(1, 200, 7) for rest in range(1, 5)]
    for rows in [3969, 8648, 11528, 57608, *near_blocks]:
        for pair in sides:
            dy, x = (torch.ones(rows, side, device=device, dtype=dtype) for side in pair)
            assert dense.wide_product(dy.T, x).unique().tolist() == [rows], (rows, pair)


def test_each_row_counts_once_and_a_safe_product_stays_whole(device, products):
    for rows in [3969, 128 * 49, 32 * 49, 100, 7]:
        a, b = torch.randint(-3, 4, (2, rows, 8), device=device).half()
        assert torch.equal(dense.wide_product(a.T, b).double(), a.T.double() @ b.double())
    assert products == [3968, 128 * 49, 32 * 49, 100, 7]


@pytest.mark.usefixtures("float16_sums")
def test_a_pointwise_convolution_ignores_fp16_accumulation(device):
    assert dense.has_products(torch.bfloat16)
    assert not dense.has_products(torch.float16)
    x = torch.ones(2, 4096, 2, 2, device=device, dtype=torch.float16)
    y = convolve(Pending(x, 4096), Filters((x.new_full((8, 4096, 1, 1), 1 + 2**-9),))).x
    assert y.unique().tolist() == [4104]
