import pytest
import torch

from zoo.ops.conv import tiles


@pytest.fixture
def device(request, kernel_device):
    """One that runs the test module's `FAMILY` of kernels."""
    family = request.module.FAMILY
    if not tiles.available(torch.empty(0, dtype=torch.bfloat16, device=kernel_device), family):
        pytest.skip(f"The {family} kernels need compute capability 9.")
    return kernel_device


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=str)
def draw(request, device):
    generator = torch.Generator().manual_seed(0)

    def integers(*shape):
        x = torch.randint(-2, 3, shape, generator=generator).to(device, request.param)
        return x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x

    return integers
