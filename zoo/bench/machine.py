"""The card, the versions, and the two ceilings that every floor comes from."""

import platform
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from importlib import metadata

import torch

from zoo.bench.timing import benchmarking, measure, release_memory

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class Ceilings:
    copy_gb_s: float
    """Bytes read plus bytes written by a large copy."""
    tflop_s: dict[str, float]
    """A large matrix product, by precision. On a GPU, fp32 means TF32."""

    def floor_ms(self, flops: float, moved: float, precision: str) -> float:
        """The least time in which the device could do `flops` and move `moved` bytes."""
        return max(flops / self.tflop_s[precision] / 1e9, moved / self.copy_gb_s / 1e6)


def measure_ceilings(device: torch.device, precisions: Iterable[str]) -> Ceilings:
    if device.type == "cuda":
        elements, side = min(2**28, torch.cuda.mem_get_info(device)[0] // 32), 8192
    else:
        elements, side = 2**23, 256
    tflop_s = {}
    with benchmarking(device):
        source = torch.rand(elements, device=device)
        copy = measure(partial(torch.empty_like(source).copy_, source), device, 0.03)
        del source
        for precision in precisions:
            pair = torch.randn(2, side, side, device=device, dtype=DTYPES[precision])
            product = measure(partial(torch.mm, *pair), device, 0.03)
            tflop_s[precision] = 2 * side**3 / product.ms / 1e9
            del pair
    release_memory(device)
    return Ceilings(2 * 4 * elements / copy.ms / 1e6, tflop_s)


def load_libraries(device: torch.device) -> None:
    """Start cuDNN and cuBLAS, so that neither a turn on the GPU nor a side pays for that."""
    x = torch.randn(8, 8, 3, 3, device=device, requires_grad=True)
    features = torch.conv2d(x, x).flatten(1)
    torch.addmm(features[0], features, features).sum().backward()


def describe_machine(device: torch.device) -> dict[str, str]:
    """The device's name, then the version of everything that a timing depends on."""
    if device.type == "cuda":
        facts = {
            "device": torch.cuda.get_device_name(device),
            "CUDA": str(torch.version.cuda),
            "cuDNN": str(torch.backends.cudnn.version()),
        }
    else:
        facts = {"device": f"{platform.machine()} CPU, {torch.get_num_threads()} thread(s)"}
    for package in ("torch", "torchvision"):
        facts[package] = metadata.version(package)
    return facts | {"Python": platform.python_version()}
