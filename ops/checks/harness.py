"""The checks that every op goes through. The tests and `zoo doctor` share them.

Each check raises `CheckFailed`. The oracle is the op's own reference, run in float64.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from zoo.ops.conv import tiles
from zoo.ops.runtime.backend import cuda_math, kernels
from zoo.ops.runtime.torch_private import DispatchMode, tree_map_only

LAYOUTS = ("contiguous", "channels_last", "sliced", "offset", "transposed")

# Allowed on top of twice the reference's own error, which can be zero by chance.
_SLACK = {torch.float32: 1e-6, torch.float16: 2.5e-4, torch.bfloat16: 2e-3}

Draw = Callable[[], Sequence[Tensor]]


class CheckFailed(AssertionError):
    """An op disagrees with its reference, or with itself."""


@dataclass(frozen=True)
class Case:
    """One call, `function(*activations, *parameters, *constants)`, giving a tensor or several.

    Activations take the dtype and layout under test. Parameters stay in float32. Both get
    gradients. Constants get none, and are compared after the call, since an op may update them.
    """

    name: str
    function: Callable[..., Tensor | Sequence[Tensor]]
    activations: Draw
    parameters: Draw = tuple
    constants: Draw = tuple

    def __str__(self) -> str:
        return self.name


@contextmanager
def as_a_large_batch() -> Iterator[None]:
    """On any card, a few pixels take the 1×1 kernels wherever a tile fits."""
    with patch.object(tiles, "MOST_BYTES", 100.0):
        yield


def relative_error(actual: Tensor, expected: Tensor) -> float:
    difference = (actual.double() - expected.double()).norm()
    return (difference / expected.double().norm().clamp_min(1e-30)).item()


def arrange(tensor: Tensor, layout: str) -> Tensor:
    """The same values, laid out in memory as `layout` says."""
    if layout == "contiguous" or tensor.dim() < 2:
        return tensor.clone(memory_format=torch.contiguous_format)
    if layout == "transposed":
        return tensor.transpose(-1, -2).contiguous().transpose(-1, -2).detach()
    # For a sequence, channels_last stands for batch-first.
    order = (0, 2, 3, 1) if tensor.dim() == 4 else (1, 0, *range(2, tensor.dim()))
    stored = tensor.permute(order)
    before, after = {"channels_last": (0, 0), "sliced": (8, 8), "offset": (1, 2)}[layout]
    width = stored.shape[-1]
    wide = stored.new_full((*stored.shape[:-1], before + width + after), float("nan"))
    view = wide[..., before : before + width].copy_(stored)
    return view.permute([order.index(axis) for axis in range(tensor.dim())]).detach()


def _draw(
    case: Case, device: torch.device, dtype: torch.dtype, layout: str, seed: int = 0
) -> list[Tensor]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        activations, parameters, constants = case.activations(), case.parameters(), case.constants()
    return [
        *(arrange(x.to(device, dtype), layout).requires_grad_() for x in activations),
        *(x.to(device, torch.float32).requires_grad_() for x in parameters),
        *(x.to(device) for x in constants),
    ]


def _widen(tensor: Tensor) -> Tensor:
    wide = tensor.detach().to(torch.float64 if tensor.is_floating_point() else tensor.dtype)
    return wide.clone().requires_grad_(tensor.requires_grad)


def _upstream(output: Tensor, layout: str) -> Tensor:
    """An irregular gradient that every dtype holds exactly, made without a random generator."""
    index = torch.arange(output.numel(), device=output.device).view(output.shape)
    values = ((index * index % 8191 % 127 - 60) / 32).to(output.dtype)
    if layout == "transposed" and output.dim() > 1:  # A zero stride, as from sum().backward().
        return values[:, :1].expand(output.shape)
    return arrange(values, layout)


def _run(function: Callable[..., Any], inputs: list[Tensor], layout: str) -> dict[str, Tensor]:
    """Every output, gradient and constant after one forward and backward pass."""
    result = function(*inputs)
    outputs = [result] if isinstance(result, Tensor) else list(result)
    values = {f"output {i}": output.detach() for i, output in enumerate(outputs)}
    if differentiable := [output for output in outputs if output.requires_grad]:
        leaves = [x for x in inputs if x.requires_grad]
        upstream = [_upstream(output, layout) for output in differentiable]
        gradients = torch.autograd.grad(differentiable, leaves, upstream)
        values |= {f"gradient {i}": gradient for i, gradient in enumerate(gradients)}
    return values | {f"input {i}": x for i, x in enumerate(inputs) if not x.requires_grad}


def _require_equal(what: str, actual: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    for name, value in expected.items():
        if not torch.equal(actual[name], value):
            raise CheckFailed(f"{what}: {name} is off by {relative_error(actual[name], value):.1e}")


@cuda_math(tf32=False, autotune=False, deterministic=True)
@as_a_large_batch()
def check_values(
    case: Case, device: torch.device, dtype: torch.dtype, layout: str = "channels_last"
) -> float:
    """Values, gradients and state are as near to float64 as the reference's are, and repeatable.

    Returns the largest relative error.
    """
    actual = _run(case.function, _draw(case, device, dtype, layout), layout)
    again = _run(case.function, _draw(case, device, dtype, layout), layout)
    with kernels("reference"):
        plain = _run(case.function, _draw(case, device, dtype, "contiguous"), layout)
        wide = [_widen(x) for x in _draw(case, device, dtype, "contiguous")]
        exact = _run(case.function, wide, layout)
    worst = 0.0
    for name, expected in exact.items():
        ours, theirs = actual[name], plain[name]
        where = f"{case} in {dtype}, {layout}: {name}"
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            raise CheckFailed(
                f"{where} is {ours.dtype} {ours.shape}, not {theirs.dtype} {theirs.shape}"
            )
        error = relative_error(ours, expected)
        bound = 2 * relative_error(theirs, expected) + _SLACK[dtype]
        if not error <= bound:
            raise CheckFailed(f"{where} is off by {error:.1e}, and {bound:.1e} is allowed")
        worst = max(worst, error)
    _require_equal(f"{case} run twice", again, actual)
    return worst


class _Recorder(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.namespace == "zoo":
            self.calls.append((op, tree_map_only(Tensor, lambda x: x.detach().clone(), args)))
        return result


def check_registration(case: Case, device: torch.device, dtype: torch.dtype) -> None:
    """Every opaque op that the case calls, forward and backward, passes `opcheck`."""
    with _Recorder() as recorder:
        _run(case.function, _draw(case, device, dtype, "channels_last"), "channels_last")
    if not recorder.calls:
        raise CheckFailed(f"{case} launched no kernel")
    for op, args in recorder.calls:
        torch.library.opcheck(op, args)


@cuda_math(tf32=False, autotune=False, deterministic=True)
def check_graph_replay(case: Case, device: torch.device, dtype: torch.dtype) -> None:
    """A CUDA graph of both passes, replayed on new values, gives the bits of a plain call."""
    layout = "channels_last"
    expected = _run(case.function, _draw(case, device, dtype, layout, seed=1), layout)
    static = _draw(case, device, dtype, layout)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = _run(case.function, static, layout)
    graph.replay()
    with torch.no_grad():
        for old, new in zip(static, _draw(case, device, dtype, layout, seed=1), strict=True):
            old.copy_(new)
    graph.replay()
    _require_equal(f"{case} replayed", actual, expected)


def check_compile(
    case: Case, device: torch.device, dtype: torch.dtype, backend: str = "inductor"
) -> None:
    """`torch.compile(fullgraph=True)` gives what a plain call gives."""
    layout = "channels_last"
    expected = _run(case.function, _draw(case, device, dtype, layout), layout)
    torch.compiler.reset()
    compiled = torch.compile(case.function, fullgraph=True, backend=backend)
    actual = _run(compiled, _draw(case, device, dtype, layout), layout)
    for name, value in expected.items():
        if not (error := relative_error(actual[name], value)) <= 2 * _SLACK[dtype]:
            raise CheckFailed(f"{case} compiled: {name} is off by {error:.1e}")
