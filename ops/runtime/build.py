"""Compiles each `csrc/*.cu` to a shared library on first use, and caches it.

The sources include no torch header and link the CUDA runtime statically. A build therefore serves
every torch version, and needs no match between torch's CUDA and the toolkit's.
"""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import ninja
import torch
from filelock import FileLock
from tqdm import tqdm

from zoo.ops.runtime.toolkit import Compiler, find_compiler

SOURCES = Path(__file__).resolve().parents[1] / "csrc"
OLDEST_ARCHITECTURE = 75
_FLAGS = (
    *("-O3", "-std=c++17", "-shared", "-Xcompiler=-fPIC", "-lineinfo"),
    # Among its GNU extensions, glibc 2.42 declares an rsqrt that clashes with CUDA 13.0's.
    *("-U_GNU_SOURCE", "-D_DEFAULT_SOURCE"),
    # Torch fixes the toolkit, and the system fixes g++, which compiles only the launchers.
    "-allow-unsupported-compiler",
)
# This header has instructions that only the target sm_90a has.
_HOPPER_ONLY = '#include "warpgroup.cuh"'
_FINISHED = "finished: "


class BuildError(RuntimeError):
    """The kernels could not be compiled or loaded."""


def cache_folder() -> Path:
    if chosen := os.environ.get("ZOO_CACHE"):
        return Path(chosen).expanduser().resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fusezoo"


def source_names() -> list[str]:
    return sorted(source.stem for source in SOURCES.glob("*.cu"))


def digest(name: str, *settings: str) -> str:
    """A key that changes with the source, the shared headers or the settings."""
    key = hashlib.sha256(repr(settings).encode())
    for file in [SOURCES / f"{name}.cu", *sorted(SOURCES.glob("*.cuh"))]:
        key.update(file.read_bytes())
    return key.hexdigest()[:16]


def library_paths(architectures: Sequence[int]) -> dict[str, Path]:
    """Where the library of each source belongs, for architectures such as 90.

    Machines that share a cache may differ in their processor, C library and toolkit. One that has
    no toolkit takes the oldest one's libraries, which the most drivers can run.
    """
    host = platform.machine(), *platform.libc_ver()
    settings = (*_FLAGS, *map(str, architectures), *host, os.environ.get("NVCC_APPEND_FLAGS", ""))
    folder, compiler = cache_folder(), find_compiler()
    release = compiler and compiler.version()

    def path(name: str) -> Path:
        stem = f"{name}-{digest(name, *settings)}"
        others = () if release else folder.glob(f"{stem}-*.so")
        return min(others, default=folder / f"{stem}-{release or 'unknown'}.so")

    return {name: path(name) for name in source_names()}


def build(architectures: Sequence[int]) -> dict[str, Path]:
    """Those paths, once the missing libraries have been built in parallel."""
    folder, libraries = cache_folder(), library_paths(architectures)
    if all(path.exists() for path in libraries.values()):
        return libraries
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # The system drops this lock when its holder dies, so a killed build blocks no later one.
        with FileLock(folder / "build.lock"):
            if missing := {name: path for name, path in libraries.items() if not path.exists()}:
                _compile(missing, architectures, folder)
    except OSError as error:
        raise BuildError(f"{error}. Set ZOO_CACHE to a folder that you can write.") from error
    return libraries


def targets(name: str, architectures: Sequence[int], known: Sequence[int]) -> list[str]:
    """The `-gencode` flags of one source, for a compiler that has the architectures `known`.

    A card that it does not know gets PTX, which the driver compiles, of the newest generation
    that the card can run.
    """
    hopper_only = _HOPPER_ONLY in (SOURCES / f"{name}.cu").read_text(encoding="utf-8")
    flags = []
    for card in architectures:
        generations = [older for older in known if older < card and older % 10 == 0]
        if card not in known and generations:
            flags.append("-gencode=arch=compute_{0},code=compute_{0}".format(max(generations)))
        else:
            target = "90a" if card == 90 and hopper_only else card
            flags.append(f"-gencode=arch=compute_{target},code=sm_{target}")
    return list(dict.fromkeys(flags))


def _compile(libraries: dict[str, Path], architectures: Sequence[int], folder: Path) -> None:
    compiler = find_compiler()
    if compiler is None:
        raise BuildError("nvcc was not found. Install the CUDA toolkit, or set CUDA_HOME.")
    known = compiler.architectures()
    script = ["rule nvcc", "  command = $compile -o $out", "  description = $out"]
    for name in libraries:
        flags = [*_FLAGS, *compiler.search_flags, *targets(name, architectures, known)]
        command = shlex.join([str(compiler.nvcc), *flags, str(SOURCES / f"{name}.cu")])
        script += [f"build {name}.so: nvcc", f"  compile = {ninja.escape(command)}"]
    print(f"Compiling the CUDA kernels into {folder} (once)", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        Path(scratch, "build.ninja").write_text("\n".join([*script, ""]), encoding="utf-8")
        succeeded, output = _run_ninja(scratch, len(libraries))
        for name, path in libraries.items():
            if (built := Path(scratch, f"{name}.so")).exists():
                built.replace(path)
    if not succeeded:
        log = folder / "build.log"
        log.write_text(output, encoding="utf-8")
        raise BuildError(_explain_failure(compiler, log))


def _run_ninja(folder: str, steps: int) -> tuple[bool, str]:
    """Whether every step succeeded, and their output."""
    # By its own path, since the virtual environment need not be on the PATH.
    program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
    lines = []
    with (
        subprocess.Popen(
            [program, "-k0", "-C", folder],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "NINJA_STATUS": _FINISHED},
            encoding="utf-8",
            errors="replace",
        ) as process,
        tqdm(total=steps, bar_format="{bar:30} {n}/{total} sources, {elapsed}") as progress,
    ):
        for line in process.stdout or ():
            lines.append(line)
            progress.update(line.startswith(_FINISHED))
    return process.returncode == 0, "".join(lines)


def _explain_failure(compiler: Compiler, log: Path) -> str:
    if shutil.which("g++") is None and not os.environ.get("NVCC_CCBIN"):
        return (
            "g++ was not found, and nvcc needs it. Install it: `apt install g++`, "
            "`dnf install gcc-c++` or `conda install -c conda-forge gxx`."
        )
    return f"{compiler.nvcc} failed. Its output is in {log}. CUDA_HOME chooses another toolkit."


def architecture(device: int | None) -> int:
    """A GPU's compute capability as one number, such as 90."""
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def gpu_architectures() -> list[int]:
    """Those of this machine's GPUs that the kernels run on."""
    present = set(map(architecture, range(torch.cuda.device_count())))
    return sorted(card for card in present if card >= OLDEST_ARCHITECTURE)


@cache
def libraries() -> dict[str, ctypes.CDLL]:
    """Every kernel library, built for this machine's GPUs and loaded."""
    if sys.platform != "linux":
        raise BuildError("They build only on Linux, which WSL provides on Windows.")
    architectures = gpu_architectures()
    if torch.version.hip or not architectures:
        raise BuildError("They need an NVIDIA GPU of compute capability 7.5 or newer.")
    loaded = {}
    for name, path in build(architectures).items():
        try:
            library = loaded[name] = ctypes.CDLL(str(path))
        except OSError as error:
            raise BuildError(f"{error}. Delete {path.parent} to build again.") from error
        library.zoo_probe.restype = ctypes.c_char_p
        if problem := library.zoo_probe():
            raise BuildError(
                f"{problem.decode()}. Point CUDA_HOME at a toolkit that suits the driver."
            )
    return loaded
