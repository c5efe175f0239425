"""Runs the real CUDA sources on CPU tensors, so that a machine with no GPU tests their logic."""

import ctypes
import re
import subprocess
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch
from filelock import FileLock

from zoo.ops.runtime import backend, binding, build, card, families, toolkit

HERE = Path(__file__).parent
# Few enough that small tensors take the kernels' grid-stride loops more than once.
MULTIPROCESSORS = 2
H100 = card.Card(90, MULTIPROCESSORS, 227 << 10)
FLAGS = [
    *("-x", "c++", "-std=c++17", "-O1", "-shared", "-fPIC", "-w", "-fno-strict-aliasing"),
    # A misaligned vector access is fatal on a GPU.
    *("-fsanitize=alignment", "-fno-sanitize-recover"),
    # The checked longjmp refuses to switch stacks.
    "-U_FORTIFY_SOURCE",
]


@cache
def toolkit_headers():
    compiler = toolkit.find_compiler()
    # nvcc may be a wrapper, so its own location says nothing.
    command = [compiler.nvcc, "--dryrun", "-c", "any.cu"]
    report = subprocess.run(command, capture_output=True, text=True).stderr
    return [*re.findall(r'"(-I[^"]+)"', report)[:1], *compiler.search_flags]


class Libraries(dict):
    def __missing__(self, name):
        key = build.digest(name, *FLAGS, (HERE / "cuda_runtime.h").read_text())
        path = build.cache_folder() / "emulated" / f"{name}-{key}.so"
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                command = ["g++", *FLAGS, "-include", HERE / "cuda_runtime.h", f"-I{HERE}"]
                command += [*toolkit_headers(), build.SOURCES / f"{name}.cu"]
                subprocess.run([*command, "-o", path.with_suffix(".part")], check=True)
                path.with_suffix(".part").replace(path)
        self[name] = ctypes.CDLL(str(path))
        return self[name]


LIBRARIES = Libraries()


def launch(function, params, dtype, device):
    architecture, count, shared_bytes = card.of(device)
    number = 1000 * architecture + (shared_bytes >> 10)
    context = binding._Context(None, binding.DTYPES.index(dtype), number, count, architecture // 10)
    return function(ctypes.byref(params), ctypes.byref(context))


def cudnn_add_relu(x, weight, residual, alpha, bias, *geometry):
    y = torch.conv2d(x.float(), weight.float(), bias.float(), *geometry)
    return (y + alpha * residual).relu().to(x.dtype)


def cudnn_relu(x, weight, bias, *geometry):
    return cudnn_add_relu(x, weight, 0, 0, bias, *geometry)


def mm(a, b, out_dtype=None, **options):
    return torch.ops.aten.mm(a.to(out_dtype or a.dtype), b.to(out_dtype or b.dtype), **options)


@contextmanager
def emulate(gpu=H100):
    """Inside the block, CPU tensors take the kernels as on that card, under `kernels=cuda`."""
    with ExitStack() as stack:
        stack.enter_context(patch.object(backend, "KERNEL_DEVICE", "cpu"))
        stack.enter_context(patch.object(backend, "_build_problem", lambda: None))
        stack.enter_context(patch.object(build, "libraries", lambda: LIBRARIES))
        stack.enter_context(patch.object(binding, "_launch", launch))
        stack.enter_context(patch.object(card, "of", lambda _: gpu))
        stack.enter_context(patch.object(families, "failures", lambda _: {}))
        stack.enter_context(patch.object(torch, "cudnn_convolution_relu", cudnn_relu))
        stack.enter_context(patch.object(torch, "cudnn_convolution_add_relu", cudnn_add_relu))
        stack.enter_context(patch.object(torch, "mm", mm))
        stack.enter_context(backend.kernels("cuda"))
        yield torch.device("cpu")
