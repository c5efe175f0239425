"""Choose the device and the dtype that a model computes in."""

import torch

from zoo.errors import UserError, unknown_name

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_ACCELERATORS = ("auto", "cpu", "cuda", "gpu")


def pick_device(accelerator: str = "auto") -> torch.device:
    """A CUDA device where there is one and `accelerator` allows it, else the CPU."""
    if accelerator not in _ACCELERATORS:
        raise unknown_name("accelerator", str(accelerator), _ACCELERATORS)
    if accelerator != "cpu" and torch.cuda.is_available():
        return torch.device("cuda")
    if accelerator in ("cuda", "gpu"):
        raise UserError(f"accelerator={accelerator} needs a CUDA GPU, and torch finds none.")
    return torch.device("cpu")


def pick_dtype(precision: str, device: torch.device) -> torch.dtype:
    """`auto` means bf16 where the GPU has it, else fp16, and fp32 on a CPU."""
    if precision != "auto" and precision not in _DTYPES:
        raise unknown_name("precision", str(precision), ["auto", *_DTYPES])
    if device.type != "cuda":
        return _DTYPES.get(precision, torch.float32)
    has_bf16 = torch.cuda.get_device_capability(device) >= (8, 0)
    if precision == "bf16" and not has_bf16:
        raise UserError("This GPU has no bf16. Use precision=fp16.")
    return _DTYPES.get(precision, torch.bfloat16 if has_bf16 else torch.float16)


def precision_name(dtype: torch.dtype) -> str:
    return next(name for name, candidate in _DTYPES.items() if candidate == dtype)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Mixed precision without the weight cache, whose casts a CUDA graph would miss."""
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, dtype, cache_enabled=False)
