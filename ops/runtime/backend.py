"""The switch between the CUDA kernels and the PyTorch references, and those of torch's own."""

import os
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from zoo.errors import UserError, unknown_name
from zoo.ops.runtime import build, card, families
from zoo.ops.runtime.families import BASIC, FAMILIES

MODES = ("auto", "cuda", "reference")
KERNEL_DEVICE = "cuda"

_mode = "auto"
_on_trial: tuple[str, ...] = ()


def set_kernels(mode: str) -> None:
    """Choose the path of every op, for the whole process."""
    global _mode
    if mode not in MODES:
        raise unknown_name("kernels mode", mode, MODES)
    _mode = mode


def current_mode() -> str:
    return _mode


@contextmanager
def kernels(mode: str) -> Iterator[None]:
    """Choose the path of every op inside a `with` block. The default comes from `ZOO_KERNELS`.

    `auto` takes the CUDA kernels where they can run, `cuda` raises in place of any fallback, and
    `reference` takes plain PyTorch. A backward pass follows the path that its forward pass took.
    """
    before = _mode
    set_kernels(mode)
    try:
        yield
    finally:
        set_kernels(before)


@contextmanager
def on_trial(*names: str) -> Iterator[None]:
    """Inside the block only these families run, whatever their verdicts: they are being checked."""
    global _on_trial
    before, _on_trial = _on_trial, names
    try:
        yield
    finally:
        _on_trial = before


def state() -> Hashable:
    """What `use_kernels` depends on, besides its arguments and the card."""
    return _mode, _on_trial


@cache
def _build_problem() -> str | None:
    try:
        build.libraries()
    except build.BuildError as error:
        return str(error)
    return None


@cache
def _card_problem(index: int) -> str | None:
    if build.architecture(index) >= build.OLDEST_ARCHITECTURE:
        return None
    return (
        f"GPU {index} ({torch.cuda.get_device_name(index)}) is older than compute capability 7.5. "
        "CUDA_VISIBLE_DEVICES chooses among the cards."
    )


@cache
def _warn_once(problem: str, family: str) -> None:
    which = "CUDA" if family == BASIC else family
    warnings.warn(f"No {which} kernels, so a slower path is used. {problem}", stacklevel=1)


@torch.compiler.assume_constant_result
def _runs(required: bool, device_type: str, index: int | None, family: str) -> bool:
    problem = None
    if device_type == "cuda":
        index = torch.cuda.current_device() if index is None else index
        problem = _card_problem(index)
    problem = problem or _build_problem()
    if not problem:
        device = torch.device(device_type) if index is None else torch.device(device_type, index)
        if card.of(device).architecture not in FAMILIES[family].cards:
            return False
        if _on_trial:
            return family in _on_trial
        problem = families.failures(device).get(family)
    if problem and required:
        raise UserError(f"kernels=cuda, but the kernels are not available. {problem}")
    if problem:
        _warn_once(problem, family)
    return problem is None


def allow_fallback(reason: str) -> None:
    """Call before taking a reference path where a kernel was expected."""
    if _mode == "cuda":
        raise UserError(f"kernels=cuda, but {reason}. Use kernels=auto to allow PyTorch's path.")


def _usable(device: torch.device, family: str = BASIC) -> bool:
    if _mode == "reference":
        return False
    if device.type != KERNEL_DEVICE:
        allow_fallback(f"the work is on the device '{device.type}'")
        return False
    asked = _mode == "cuda", device.type, device.index
    return _runs(*asked, BASIC) and (family == BASIC or _runs(*asked, family))


def use_kernels(tensor: Tensor, family: str = BASIC) -> bool:
    """Whether an op on `tensor` takes its kernel, which is of this row of `FAMILIES`.

    Under `kernels=cuda` a fallback raises, unless the family is not written for the card.
    """
    if not _usable(tensor.device, family):
        return False
    if tensor.dtype == torch.float64:
        allow_fallback("there are no float64 kernels")
        return False
    return True


def describe_kernels(device: torch.device | str) -> str:
    """The line that says which path a run on `device` takes. It builds the kernels if need be."""
    device = torch.device(device)
    if _usable(device):
        return "Kernels: CUDA"
    if _mode == "reference":
        reason = "kernels=reference"
    elif device.type == KERNEL_DEVICE:
        reason = "the CUDA kernels are not available"
    else:
        reason = f"running on {device.type}"
    return f"Kernels: PyTorch reference ({reason})"


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype that an op which follows autocast gives for `tensor`."""
    kind = tensor.device.type
    if tensor.dtype != torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return tensor.dtype


set_kernels(os.environ.get("ZOO_KERNELS") or "auto")


@contextmanager
def cuda_math(tf32: bool, autotune: bool, deterministic: bool = False) -> Iterator[None]:
    """Set TF32, for convolutions and matrix products alike, and how cuDNN picks its algorithms."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.allow_tf32, matmul.allow_tf32, cudnn.benchmark, cudnn.deterministic
    cudnn.allow_tf32, matmul.allow_tf32, cudnn.benchmark = tf32, tf32, autotune
    cudnn.deterministic |= deterministic
    try:
        yield
    finally:
        cudnn.allow_tf32, matmul.allow_tf32, cudnn.benchmark, cudnn.deterministic = before
