"""Weight gradients on a second stream, while a CUDA graph is being captured.

No layer waits for a weight's gradient, so it can fill the gaps that the other kernels leave.
Outside a graph the launches set the pace, and a second stream would only add to them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from zoo.ops.image.layout import wants_gradient
from zoo.ops.runtime import torch_private
from zoo.ops.runtime.toolkit import cublas_version

# The most that unfinished work may keep from being freed.
_BACKLOG_BYTES = 96 << 20
# Scratch memory does not shrink with the batch. Its part of that is so many of the layer's inputs,
# or this much if that is more.
_SCRATCH_INPUTS, _SCRATCH_BYTES = 4, 24 << 20


@dataclass
class _Side:
    stream: torch.cuda.Stream
    # `record_stream` would keep these until the end of the capture.
    held: list[Tensor] = field(default_factory=list)
    scratch_bytes: int = 0


_sides: dict[torch.cuda.Stream, _Side] = {}


def is_safe(device: torch.device) -> bool:
    """Whether cuBLAS can be trusted while another stream works.

    On cards with tensor memory, its products could be wrong from version 12.8 on. NVIDIA mended
    that in 13.3, and in the patch 13.1.1.
    """
    if torch.cuda.get_device_capability(device)[0] not in (10, 11):
        return True
    version = cublas_version()
    return version is not None and ((13, 1, 1) <= version < (13, 2) or version >= (13, 3))


def awaited(weights: tuple[Tensor, ...]) -> tuple[tuple[Tensor, ...], Node | None]:
    """Stand-ins for `weights`, and the node where their gradients wait for the second stream."""
    if torch.compiler.is_compiling() or not (weights[0].is_cuda and wants_gradient(*weights)):
        return weights, None
    if not (torch.cuda.is_current_stream_capturing() and is_safe(weights[0].device)):
        return weights, None
    stand_ins = _Await.apply(*weights)
    node = stand_ins[0].grad_fn
    torch_private.run_last(node)
    return stand_ins, node


def run(
    work: Callable[[], object],
    tensors: Sequence[Tensor],
    waiter: Node | None,
    scratch_bytes: int = 0,
    input_bytes: int = 0,
) -> None:
    """Call `work`, on the second stream if `waiter` is going to wait for it.

    `tensors` are all that it reads and writes. Nothing may change them until then. So many of their
    bytes are scratch memory, of a layer whose input has `input_bytes`.
    """
    if waiter is None or not torch_private.will_run(waiter):
        work()
        return
    room = _BACKLOG_BYTES - _bytes(tensors)
    main = torch.cuda.current_stream()
    if main not in _sides:
        _sides[main] = _Side(torch.cuda.Stream())
    side = _sides[main]
    scratch_room = max(_SCRATCH_INPUTS * input_bytes, _SCRATCH_BYTES) - scratch_bytes
    if _bytes(side.held) > room or (scratch_bytes and side.scratch_bytes > max(scratch_room, 0)):
        join()
    if room < 0:
        work()
        return
    side.held += tensors
    side.scratch_bytes += scratch_bytes
    side.stream.wait_stream(main)
    with torch.cuda.stream(side.stream):
        work()


@contextmanager
def joined() -> Iterator[None]:
    """Goes inside a capture, whose end would otherwise hide an error of the backward pass."""
    try:
        yield
    finally:
        join()


def join() -> None:
    """Wait for the second stream's work, and let go of its tensors."""
    main = torch.cuda.current_stream()
    if (side := _sides.get(main)) and side.held:
        # What is held may be left from a failed capture, and the stream not be in this one yet.
        side.stream.wait_stream(main)
        main.wait_stream(side.stream)
        side.held.clear()
        side.scratch_bytes = 0


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


class _Await(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(weight.detach() for weight in weights)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        join()
        return gradients
