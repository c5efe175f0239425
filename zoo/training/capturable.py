"""Find out whether someone else's model or loss can be replayed from a CUDA graph."""

import pickle
import random
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from zoo.fusion.tracing import Inspector, Untraceable
from zoo.ops import kernels
from zoo.ops.runtime import torch_private
from zoo.ops.runtime.probe import Probe

# Fewer steps than this between two captures did not pay for the first.
_WORTHWHILE = 100
_MOST_WASTED = 3


def why_not_capturable(objective: Callable[[], Tensor], module: nn.Module) -> str | None:
    """Try one pass of `objective` and its backward, and leave `module` as it was."""
    device = next(module.parameters()).device
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else []), kernels("reference"):
        objective()  # What a first call sets up is no obstacle.
        generators, attributes = _host_generators(on_gpu), _attributes(module)
        with Probe(device) as probe:
            objective().backward()
        drew = generators != _host_generators(on_gpu)
        waits = on_gpu and not probe.waits_in and _waits_for_gpu(objective)
    module.zero_grad()
    with torch.no_grad():
        for buffer, saved in buffers:
            buffer.copy_(saved)
    if drew:
        return "draws random numbers on the host, which a graph would draw only once"
    for name, value in _attributes(module).items():
        if attributes.get(name, value) != value:
            return f"changes {name} at each call, which a graph would not"
    if probe.waits_in:
        return f"moves values between the GPU and the host, in {probe.waits_in}"
    return "waits for the GPU inside one of torch's functions" if waits else None


class PythonState:
    """Tells when a graph of `loss(module, *batch)` no longer does what the Python would.

    Dynamo guards all that the user's code reads: attributes, globals, closures and hooks.
    """

    def __init__(self, loss: Callable[..., Any]) -> None:
        self._inspect = Inspector(loss, _without_side_effects)
        self._seen: dict[Hashable, Hashable] = {}
        self._steps = self._wasted = 0

    def has_changed(self, module: nn.Module, batch: Sequence[Tensor]) -> bool:
        """Since the last batch of this shape. It raises `Untraceable` where no graph will do."""
        trace, inputs = self._inspect(module, *batch)
        given = set(map(id, batch))
        state = (trace, *[_as_captured(x) for x in inputs if id(x) not in given])
        shapes = tuple(x.shape for x in batch)
        self._steps += 1
        if self._seen.setdefault(shapes, state) == state:
            return False
        self._wasted = self._wasted + 1 if self._steps < _WORTHWHILE else 0
        if self._wasted >= _MOST_WASTED:
            raise Untraceable("it reads Python state that keeps changing")
        self._seen, self._steps = {shapes: state}, 0
        return True


def _without_side_effects(_: fx.GraphModule) -> object:
    if torch_private.trace_has_side_effects():
        raise Untraceable("it changes Python state at each call, which a graph would not")
    return object()


def _as_captured(value: Any) -> Any:
    """A graph holds the address of a tensor on the GPU, and the value of anything else."""
    if not isinstance(value, Tensor):
        return value
    return value.item() if value.is_cpu and value.numel() == 1 else value.data_ptr()


def _waits_for_gpu(call: Callable[[], object]) -> bool:
    """Some functions, such as a weighted and smoothed cross-entropy, wait only when unwatched."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return any("called a synchronizing" in str(warning.message) for warning in caught)


def _host_generators(with_torch: bool) -> bytes:
    state = torch.get_rng_state().numpy() if with_torch else None
    return pickle.dumps((random.getstate(), np.random.get_state(), state))


def _attributes(module: nn.Module) -> dict[str, str]:
    """The numbers that the modules hold, as text, since NaN differs from itself."""
    return {
        f"{path}.{name}".lstrip("."): repr(value)
        for path, part in module.named_modules()
        for name, value in vars(part).items()
        if isinstance(value, int | float)
    }
