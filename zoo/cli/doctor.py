"""Report the toolchain, and check the kernels against their references on this GPU.

    zoo doctor
    zoo doctor op=max_pool2d        check one row only
    zoo doctor op=resnet18_step

Values, gradients and updated state are compared with the reference in float64, in each dtype that
the GPU has: first for each op, then for training steps that replay from a CUDA graph. It also
renews the verdicts on kernels that are new to this card. The exit status is 1 if the kernels cannot
be built, or if a check fails. CUDA_VISIBLE_DEVICES chooses the card.
"""

import platform
import shutil
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import ninja
import torch

from zoo.cli.config import Config
from zoo.cli.step_check import CLASSES, check_step
from zoo.data.images.pipeline import gpu_decoder
from zoo.errors import UserError, unknown_name
from zoo.ops import kernels
from zoo.ops.checks import all_cases, trial
from zoo.ops.checks.harness import check_values
from zoo.ops.runtime import build, families, side_stream, toolkit
from zoo.ops.runtime.backend import describe_kernels, on_trial
from zoo.training.precision import pick_device, pick_dtype, precision_name
from zoo.weights.create import create_model

#: Returns the largest relative error, or raises.
Check = Callable[[torch.device, torch.dtype], float]

# Between them: dense, pointwise and depthwise convolutions, shortcuts, pools and a shuffle.
_STEP_MODELS = ("resnet18", "shufflenet_v2")


def run(config: Config) -> None:
    checks = _checks_by_row(config["op"])
    device = pick_device()
    facts = _toolchain(device)
    width = max(map(len, facts))
    for name, value in facts.items():
        print(f"{name:<{width}}  {value}")
    if device.type != "cuda":
        print("\nTorch finds no GPU. Every op takes its PyTorch reference: nothing to check.")
        return
    with kernels("cuda"), on_trial(*families.FAMILIES):
        started = time.perf_counter()
        path = describe_kernels(device)
        print(f"\n{path}, ready in {time.perf_counter() - started:.1f} s\n")
        if config["op"] is None:
            trial.renew(device)
        dropped = list(families.failures(device).values())
        for line in dropped:
            print(line, flush=True)
        dtypes = dict.fromkeys([torch.float32, torch.float16, pick_dtype("auto", device)])
        run_checks(checks, device, list(dtypes), dropped)


def run_checks(
    checks: Mapping[str, Sequence[Check]],
    device: torch.device,
    dtypes: Sequence[torch.dtype],
    earlier_failures: Sequence[str] = (),
) -> None:
    """Print each row's largest relative error in each dtype, and raise if any is too large."""
    width = max(map(len, checks))
    print(f"{'':<{width}}", *(f"{precision_name(dtype):>8}" for dtype in dtypes))
    failures = list(earlier_failures)
    for row, calls in checks.items():
        cells = []
        for dtype in dtypes:
            try:
                cells.append(f"{max(check(device, dtype) for check in calls):.1e}")
            except (AssertionError, RuntimeError) as error:
                cells.append("FAILED")
                failures.append(f"{row}: {str(error).strip().partition(chr(10))[0]}")
        print(f"{row:<{width}}", *(f"{cell:>8}" for cell in cells), flush=True)
    if failures:
        print("", *failures, sep="\n")
        raise UserError(
            f"{len(failures)} of the checks failed. Use kernels=reference for now, "
            "and send this whole output with a bug report."
        )
    print("\nEvery kernel agrees with its reference. The figures are relative errors from float64.")


def _checks_by_row(chosen: object) -> dict[str, list[Check]]:
    checks: dict[str, list[Check]] = defaultdict(list)
    for case in all_cases():
        checks[case.name.split()[0]].append(partial(check_values, case))
    for model in _STEP_MODELS:
        checks[f"{model}_step"].append(partial(check_step, partial(create_model, model, CLASSES)))
    if chosen is None:
        return checks
    if str(chosen) not in checks:
        raise unknown_name("op", str(chosen), checks)
    return {str(chosen): checks[str(chosen)]}


def _toolchain(device: torch.device) -> dict[str, str]:
    """What a bug report needs to say about this machine."""
    nvcc = host_compiler = "not found"
    if compiler := toolkit.find_compiler():
        nvcc = f"{compiler.nvcc} ({compiler.version() or 'does not run'})"
    if found := shutil.which("g++"):
        version = subprocess.run([found, "-dumpfullversion"], capture_output=True).stdout
        host_compiler = f"{found} ({version.decode().strip()})"
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    facts = {
        "system": platform.platform(),
        "python": platform.python_version(),
        "torch": f"{torch.__version__} (CUDA {torch.version.cuda})",
        "cudnn": str(torch.backends.cudnn.version()),
        "cublas": ".".join(map(str, toolkit.cublas_version() or ["unknown"])),
        "nvcc": nvcc,
        "g++": host_compiler,
        "ninja": ninja.__version__,
        "gpu": ", ".join(f"{gpu.name} (sm_{gpu.major}{gpu.minor})" for gpu in gpus) or "none",
        "jpeg decoder": gpu_decoder.describe(device),
        "kernel cache": str(build.cache_folder()),
    }
    if device.type == "cuda" and not side_stream.is_safe(device):
        facts["second stream"] = "off: this cuBLAS can be wrong on this card when streams overlap"
    return facts
