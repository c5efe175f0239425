"""`zoo doctor`'s check of whole training steps, replayed from a CUDA graph.

Kernels that are right one by one can still go wrong together: in a graph they overlap, and the
weights' gradients run on a second stream.
"""

import copy
from collections import defaultdict
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.fusion.replay.policy import direct_launches
from zoo.ops.checks.harness import CheckFailed, as_a_large_batch, relative_error
from zoo.ops.runtime.backend import cuda_math, kernels
from zoo.ops.runtime.capture import Session
from zoo.training.graphs import EAGER_CALLS, Graphed
from zoo.training.precision import autocast

CLASSES = 10
_STEPS = EAGER_CALLS + 2
# On top of twice the reference's error. Rounding can flip a ReLU, which moves every gradient
# before it, on either path.
_SLACK = 0.03


@cuda_math(tf32=False, autotune=False, deterministic=True)
@as_a_large_batch()
def check_step(
    build: Callable[[], nn.Module],
    device: torch.device,
    dtype: torch.dtype,
    shape: tuple[int, ...] = (16, 3, 64, 64),
) -> float:
    """Train a classifier of `CLASSES` for a few steps, and return its largest relative error.

    The graph must give the bits of plain calls. Each layer's gradients and statistics must be
    about as near to float64 as the reference's are.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = _steadied(build()).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        images = torch.randn(_STEPS, *shape).to(device)
        labels = torch.randint(CLASSES, (_STEPS, shape[0])).to(device)
    graphed = _train(model, images, labels, dtype, graph=device.type == "cuda")
    eager = _train(model, images, labels, dtype)
    with kernels("reference"):
        plain = _train(model, images, labels, dtype)
        exact = _train(model.double(), images.double(), labels, torch.float32)
    worst = 0.0
    for name, expected in exact.items():
        error = relative_error(graphed[name], expected)
        bound = 2 * relative_error(plain[name], expected) + _SLACK
        if not error <= bound:
            raise CheckFailed(f"in {dtype}, {name} are off by {error:.1e}, not within {bound:.1e}")
        if not torch.equal(graphed[name], eager[name]):
            raise CheckFailed(f"in {dtype}, {name} differ between a graph and plain calls")
        worst = max(worst, error)
    return worst


def _steadied(model: nn.Module) -> nn.Module:
    """With half of its ReLUs off, a deep network amplifies rounding until it hides any fault."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.uniform_(layer.weight, 0.5, 1.0)
            nn.init.uniform_(layer.bias, 1.0, 1.5)
    return model


def _train(
    model: nn.Module, images: Tensor, labels: Tensor, dtype: torch.dtype, graph: bool = False
) -> dict[str, Tensor]:
    """Each layer's statistics, and its momentum, which sums the gradients of every step."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5, momentum=0.9, fused=True)

    def step(batch: Tensor, targets: Tensor) -> None:
        with direct_launches(), autocast(batch.device, dtype):
            # A mean would leave gradients that float16 loses.
            loss = F.cross_entropy(model(batch), targets, reduction="sum")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    call = Graphed(step, Session(images.device)) if graph else step
    for batch, targets in zip(images, labels, strict=True):
        call(batch.contiguous(memory_format=torch.channels_last), targets)

    # By layer, since the gradient of a BN bias ahead of another BN is zero, and alone is noise.
    parts = defaultdict(list)
    for key, parameter in model.named_parameters():
        momentum = optimizer.state[parameter]["momentum_buffer"]
        parts[f"the gradients of {key.rpartition('.')[0]}"].append(momentum)
    for key, buffer in model.named_buffers():
        if buffer.is_floating_point():
            parts[f"the statistics of {key.rpartition('.')[0]}"].append(buffer)
    return {name: torch.cat([x.flatten() for x in part]) for name, part in parts.items()}
