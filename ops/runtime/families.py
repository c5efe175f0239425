"""The families of kernels, and the check that one must pass on a card where it has never run.

A compiler can get a new card's code wrong. So the family's cases run there once, after the build,
and the verdict is kept beside the libraries. They run in another process, since a kernel that
crashes takes its process's GPU context with it, and this one may be capturing or tracing. A card
in exclusive mode admits no second process, so `zoo doctor` runs them in its own.
"""

import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Container, Mapping
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock

from zoo.ops.runtime import build, card
from zoo.ops.runtime.binding import DTYPES


class Family(NamedTuple):
    #: The names of its cases in `ops/checks`.
    cases: tuple[str, ...]
    #: The architectures on which it has passed all its GPU tests, and needs no check.
    passed: tuple[int, ...] = ()
    #: The architectures that it is written for.
    cards: Container[int] = range(build.OLDEST_ARCHITECTURE, 1000)
    dtypes: tuple[torch.dtype, ...] = DTYPES


#: The kernels that no other row names. The other families need them.
BASIC = "basic"
#: Inputs and outputs that choose each tile of the 1×1 kernels, and fill none.
WIDTHS = ((72, 20), (232, 44), (136, 68), (228, 116), (60, 132), (100, 140), (68, 260))

FAMILIES = {
    BASIC: Family(
        (
            "batch_norm 58 relu=True train",
            "frozen_bn_bn_add_relu 60 channels",
            "tail 2 norms relu_first=False train",
            "join (58, 58) into (116,) train",
            "activation SILU train",
            "activation GELU train",
            "max_pool2d (2, 136, 7, 5) (3, 1, 1)",
            "relu_pool of parts train",
            "avg_pool2d (2, 1, 7, 9) (2,)",
            "adaptive_avg_pool2d (2, 272, 7, 9) (1,)",
            "depthwise 2 norms stride 2 train",
            "depthwise_activated 5x5 stride 1 SILU (9, 16) train",
            "squeeze_excite (3, 20, 21, 19) SILU SIGMOID train",
            "dense_block (136, 8, 16, 8, 8) train",
            "in_layout (2, 72, 8, 9)",
            "channel_shuffle (3, 60, 5, 7) (3,)",
            "convolve grouped and shuffled",
            "convolve stem 7x7 stride 2 width 25",
            "convolve_relu prepared frozen",
            "crop_resize to 17",
            "resize bicubic",
            "recolour",
            "forget_mult (70, 3, 12) gates<0.05 h0",
            "qrnn_pool (70, 3, 12) fo zoneout dropout seeded",
            "pad_weight (3, 5, 550) to 8x552",
            "embed_tokens 4x3 of 9x530",
            "penalised_dropout (9, 3, 13)",
            "token_loss 3x2104 of 2101",
        ),
        passed=(90,),
    ),
    "folding": Family(("convolve_relu prepared frozen",), passed=(90,)),
    "1x1": Family(
        (
            "pointwise pair train",
            "pointwise shuffle unit train",
            *[f"pointwise residual from {inputs} to {outputs} train" for inputs, outputs in WIDTHS],
        ),
        passed=(90,),
        cards=range(80, 1000),
        dtypes=DTYPES[1:],
    ),
    "stem": Family(
        (
            "stem (20, 3, 7, 7) stride 2 on (13, 20), pooled train",
            "stem (12, 3, 3, 3) stride 2 on (13, 20), pooled eval",
            "stem (8, 3, 3, 3) stride 1 on (7, 9) bias",
        ),
        passed=(90,),
        cards=range(80, 1000),
        dtypes=DTYPES[1:],
    ),
    "3x3": Family(
        (
            "convolve 3×3 from 60 to 52 on (3, 47) train",
            "convolve 3×3 from 64 to 60 on (3, 43), pooled bias",
        ),
        passed=(90,),
        cards=(90,),
        dtypes=DTYPES[1:],
    ),
    "wide": Family(
        (
            "convolve wide 1×1 of a shared sum train",
            "convolve wide 3×3 at stride 2 train",
            "convolve wide 1×1 that masks frozen",
            "convolve wide 3×3 with a ReLU bias",
            "convolve wide MLP bias",
        ),
        passed=(90,),
        cards=(90,),
        dtypes=DTYPES[1:],
    ),
    "low latency": Family(
        (
            "low_latency 3x3 from 40 to 20 stride 2 SILU frozen",
            "low_latency 1x1 from 20 to 72 stride 1 RELU frozen",
            "low_latency depthwise from 44 to 24 stride 2 frozen",
        ),
        passed=(90,),
        cards=(90,),
        dtypes=DTYPES[1:],
    ),
    "back to back": Family(
        (
            "back_to_back from 128 to 64 frozen",
            "back_to_back from 64 to 64 frozen",
            "back_to_back from 64 to 128 frozen",
        ),
        passed=(90,),
        cards=range(80, 1000),
        dtypes=DTYPES[1:],
    ),
    "depthwise 7x7": Family(
        (
            "depthwise_7x7 (3, 20, 9, 16) shared=True bias",
            "depthwise_7x7 (1, 8, 61, 5) shared=False bias",
        ),
        passed=(90,),
    ),
    "upsampling": Family(
        (
            "upsample_sum bilinear 20 train",
            "upsample_sum nearest 72 bias",
            "upsample (2, 72, 1, 2) ((35, 9), None, 'bilinear', None, None)",
            "upsample (2, 8, 3, 5) (None, 2, 'nearest', None, None)",
        ),
        passed=(90,),
    ),
    "concatenation": Family(("join_parts forked",), passed=(90,)),
    "dilated depthwise": Family(
        ("depthwise_dilated 2 RELU6 20 (7, 9) train", "depthwise_dilated 6 NONE 136 (5, 8) bias"),
        passed=(90,),
    ),
    "image_norm": Family(
        (
            "group_norm (2, 20, 7, 9) both plus wide kept",
            "group_norm (1, 16, 27, 31) narrow",
            "layer_scale (3, 64, 4, 5) both plus wide kept",
        ),
        passed=(90,),
    ),
    "layer_norm": Family(
        ("layer_norm (3, 20, 7, 9) both", "layer_norm (2, 520, 2, 5) narrow"), passed=(90,)
    ),
}

_COMMAND = (sys.executable, "-P", "-m", "zoo.ops.checks.trial")
_TIMEOUT_SECONDS = 300
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)

#: For each family that was checked, what went wrong, or None.
Verdicts = dict[str, str | None]


class _NoVerdict(Exception):
    """The check could not run, through no fault of the kernels."""


def untried_on(device: torch.device) -> list[str]:
    architecture = card.of(device).architecture
    return [
        name
        for name, family in FAMILIES.items()
        if architecture in family.cards and architecture not in family.passed
    ]


@cache
def failures(device: torch.device) -> Mapping[str, str]:
    """The families that must not run on this card, each with a sentence that says why."""
    if not (untried := untried_on(device)):
        return {}
    path, verdicts, obstacle = _record(device), Verdicts(), None
    with ExitStack() as stack:
        # A cache that can't be written, or holds no verdict yet, only costs the check's time.
        with suppress(OSError):
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        with suppress(OSError, ValueError):
            verdicts = json.loads(path.read_text(encoding="utf-8"))
        while not (obstacle or verdicts.get(BASIC)) and {*untried} - {*verdicts}:
            try:
                verdicts |= _check(device, [name for name in untried if name not in verdicts])
            except _NoVerdict as error:
                obstacle = f"could not be checked on this GPU ({error})"
            with suppress(OSError):
                path.write_text(json.dumps(verdicts), encoding="utf-8")
    problems = {name: obstacle for name in untried if obstacle and name not in verdicts}
    problems |= {name: f"failed on this GPU ({why})" for name, why in verdicts.items() if why}
    return {
        name: f"The {name} kernels {problem}. `zoo doctor` checks them again."
        for name, problem in problems.items()
    }


def keep(device: torch.device, verdicts: Verdicts) -> None:
    """These replace the card's verdicts. Its next use checks the families that they lack."""
    with suppress(OSError):
        _record(device).write_text(json.dumps(verdicts), encoding="utf-8")
    failures.cache_clear()


def _record(device: torch.device) -> Path:
    """The file of the verdicts on this build and this model of card."""
    libraries = build.library_paths(build.gpu_architectures())
    names = [path.name for path in libraries.values()]
    key = hashlib.sha256(repr((names, card.of(device), FAMILIES)).encode()).hexdigest()
    return build.cache_folder() / f"checked-{key[:16]}.json"


def _check(device: torch.device, names: list[str]) -> Verdicts:
    """The verdicts on these families, up to the first that fails."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    print(f"Checking the CUDA kernels on {device} (once)", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "verdicts.json")
        try:
            process = subprocess.run(
                [*_COMMAND, str(report), str(device), *names],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                timeout=_TIMEOUT_SECONDS,
                encoding="utf-8",
                errors="replace",
            )
        except subprocess.TimeoutExpired:
            obstacle = f"no answer in {_TIMEOUT_SECONDS} s"
        except OSError as error:
            obstacle = str(error)
        else:
            said = process.stderr.strip().rpartition("\n")[2]
            obstacle = said or f"the check ended with status {process.returncode}"
            if process.returncode and -process.returncode not in _CRASHES:
                raise _NoVerdict(obstacle)
        if not report.exists():
            raise _NoVerdict(obstacle)
        return json.loads(report.read_text(encoding="utf-8"))
