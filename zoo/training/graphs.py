"""Replay a function from CUDA graphs, one for each shape of its inputs."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from zoo.errors import UserError
from zoo.ops.runtime.capture import Session

EAGER_CALLS = 2


@dataclass
class _Variant:
    inputs: tuple[Tensor, ...]
    eager_calls: int = 0
    #: The session owns the graph.
    graph: Callable[[], torch.cuda.CUDAGraph | None] | None = None


class Graphed:
    """Calls `function` exactly once for each call, at first eagerly and then from a graph.

    The warm-up that a capture needs is made of real calls, so no statistic, gradient or random
    state moves more than it would without graphs. `function` must leave its results in tensors that
    outlive it, and depend on no Python state that changes. As nothing of a graph's memory is read
    after a replay, the graphs can share one pool and replay in any order. When the session is
    released, they are captured again as they are needed.
    """

    def __init__(self, function: Callable[..., None], session: Session) -> None:
        self._function = function
        self._session = session
        self._variants: dict[tuple, _Variant] = {}

    @property
    def graphs(self) -> list[torch.cuda.CUDAGraph]:
        return [graph for v in self._variants.values() if (graph := v.graph and v.graph())]

    def __call__(self, *inputs: Tensor) -> None:
        key = tuple((tensor.shape, tensor.dtype) for tensor in inputs)
        variant = self._variants.get(key)
        if variant is None:
            variant = self._variants[key] = _Variant(tuple(map(torch.empty_like, inputs)))
        for static, tensor in zip(variant.inputs, inputs, strict=True):
            static.copy_(tensor)
        if variant.eager_calls < EAGER_CALLS:
            self._warm_up(variant)
            return
        graph = (variant.graph and variant.graph()) or self._capture(variant)
        graph.replay()

    def forget(self) -> None:
        """Start again from the warm-up, since Python state that `function` reads has changed."""
        self._session.release()
        for variant in self._variants.values():
            variant.eager_calls = 0

    def _warm_up(self, variant: _Variant) -> None:
        # An eager call cannot use the graphs' pool, and both together would double the peak.
        self._session.release()
        # Libraries keep a workspace for each stream, so warm up on the one that captures.
        current = torch.cuda.current_stream()
        self._session.stream.wait_stream(current)
        with torch.cuda.stream(self._session.stream):
            self._function(*variant.inputs)
        current.wait_stream(self._session.stream)
        variant.eager_calls += 1

    def _capture(self, variant: _Variant) -> torch.cuda.CUDAGraph:
        try:
            with self._session.capturing(id(self)) as graph:
                self._function(*variant.inputs)
        except RuntimeError as error:
            if "captur" not in str(error):
                raise
            cause = str(error.__context__ or error).splitlines()[0]
            raise UserError(
                f"The step cannot be captured ({cause}). Add cuda_graph=false."
            ) from error
        variant.graph = weakref.ref(graph)
        return graph
