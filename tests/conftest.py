import gc
import logging
import shutil
import sys
import warnings

import pytest
import torch

from tests.hydra_memo import remembering
from tests.ops.emulator import emulate
from zoo.ops import kernels
from zoo.ops.runtime import toolkit

# Pytest would give this log a handler, and Dynamo would then describe all that it does.
logging.getLogger("torch.__trace").propagate = True
# Imports, traces and configs make millions of objects, which by default are searched every 700.
gc.set_threshold(100_000)


def pytest_collection_modifyitems(items):
    gc.freeze()  # The modules are here to stay, so a full collection need not visit them.
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def kernel_mode(request):
    """GPU tests may not fall back, and no test leaves its mode or its seed to the next."""
    torch.manual_seed(0)
    with kernels("cuda" if request.node.get_closest_marker("gpu") else "auto"):
        yield
    # A trainer leaves this on. Setting it imports Inductor, so the other tests only look.
    if torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="session", autouse=True)
def remembered_configs():
    with remembering():
        yield


@pytest.fixture(scope="session")
def compilers():
    """For tests that compile the kernels. On Linux, where the install brings nvcc, none skips."""
    if sys.platform != "linux":
        warnings.warn("The CUDA sources are not tested: they compile only on Linux.", stacklevel=1)
        pytest.skip("needs Linux")
    if toolkit.find_compiler() is None:
        pytest.fail("nvcc was not found. `pip install -e .` brings it.", pytrace=False)
    if shutil.which("g++") is None:
        pytest.fail("g++ was not found. Install it.", pytrace=False)


@pytest.fixture
def emulated(request):
    """The CPU, running the CUDA sources."""
    if torch.cuda.is_available():
        pytest.skip("the GPU runs the kernels")
    request.getfixturevalue("compilers")
    with emulate() as device:
        yield device


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_device(request):
    """A device on which the kernels run."""
    if request.param == "cuda":
        return torch.device("cuda")
    return request.getfixturevalue("emulated")
