"""The two CUDA graphs of a region at one shape."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from zoo.fusion.replay.region import Call, Gradients, Region, differentiate
from zoo.ops.runtime import capture, torch_private


class Graphs:
    """Captures a region's plan without running it, so no statistic or random state moves.

    The capture sees aliases of the parameters. So their hooks don't fire, and their later updates
    don't outdate the capture's autograd graph. That graph is kept, with all that it saved: a second
    backward pass is then right, and one that has no CUDA graph can run without.
    """

    def __init__(
        self, session: capture.Session, region: Region, inputs: Sequence[Any], backward: bool
    ) -> None:
        self._session, self._region = session, region
        self._lock = threading.Lock()
        #: The calls that may still need their activations.
        self.waiting: weakref.WeakSet[Call] = weakref.WeakSet()
        self._copied = [
            i for i, x in enumerate(inputs) if torch.is_tensor(x) and not region.held[i]
        ]
        trains, kind = torch.is_grad_enabled(), region.device.type
        # A cast that autocast keeps would outlive the graph's memory.
        uncached = torch.autocast(kind, None, torch.is_autocast_enabled(kind), cache_enabled=False)
        # What torch makes during a capture, such as its generator's state, must outlast this mode.
        with torch.inference_mode(False), torch.set_grad_enabled(trains), uncached:
            self._capture(list(inputs), backward and bool(region.trained))

    def _capture(self, inputs: list[Any], backward: bool) -> None:
        region = self._region
        for place, x in enumerate(inputs):
            if isinstance(x, Tensor):
                x = x.data if region.held[place] else torch.empty_like(x)
                inputs[place] = x.requires_grad_() if place in region.trained else x
        self._inputs, self._trained = inputs, [inputs[place] for place in region.trained]
        with self._session.capturing(region) as self._forward:
            self._outputs = region.plan(*inputs)
        self._differentiable = [y.requires_grad for y in self._outputs]
        self._backward = None
        if backward and any(self._differentiable):
            self._incoming = [
                torch.empty_like(y) if y.requires_grad else None for y in self._outputs
            ]
            no_casts = torch.autocast(region.device.type, enabled=False)
            with no_casts, self._session.capturing(region) as self._backward:
                self._gradients = differentiate(self._outputs, self._trained, self._incoming, True)

    def __call__(self, inputs: Sequence[Any], seen: Callable[[], None]) -> Sequence[Tensor]:
        """`seen` is called if a backward pass comes that has no graph."""
        state = self._region.state(inputs) if self._trained else None
        with self._lock, torch.no_grad():
            for place in self._copied:
                self._inputs[place].data.copy_(inputs[place])
            self._forward.replay()
            results = [y.clone() for y in self._outputs]
        if state is None:
            return results
        call = Call(self._region, state, lambda gradients: self._differentiate(gradients, seen))
        self.waiting.add(call)
        return call.attach(results, self._differentiable)

    def _differentiate(self, gradients: Gradients, seen: Callable[[], None]) -> Gradients:
        with self._lock:
            if self._backward is None:
                seen()
                return differentiate(self._outputs, self._trained, gradients, True)
            # Each output that gets a gradient leads to every parameter, so zeros hide no `None`.
            for static, gradient in zip(self._incoming, gradients, strict=True):
                if static is not None:
                    static.zero_() if gradient is None else static.copy_(gradient)
            self._backward.replay()
            # Autograd keeps what it is given, and the next replay would overwrite that.
            copies = iter(torch_private.copies([g for g in self._gradients if g is not None]))
        return [None if gradient is None else next(copies) for gradient in self._gradients]
