"""The check of `ops/runtime/families.py`. As a program it takes REPORT DEVICE FAMILY..."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from zoo.ops.checks import all_cases
from zoo.ops.checks.harness import check_values
from zoo.ops.runtime import backend, card, families
from zoo.ops.runtime.families import BASIC, FAMILIES, Verdicts

# What CUDA, cuDNN and cuBLAS say when another program has the card's memory.
_NO_MEMORY = ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED")


def verdicts(device: torch.device, names: list[str]) -> Iterator[tuple[str, str | None]]:
    """Up to the first failure, after which the GPU may be of no more use.

    At every moment a family's latest verdict is what is true if the process goes no further.
    """
    cases = {case.name: case for case in all_cases(large=True)}
    lacking = torch.bfloat16 if card.of(device).architecture < 80 else None
    for name in names:
        dtypes = [dtype for dtype in FAMILIES[name].dtypes if dtype != lacking]
        for case in [cases[each] for each in FAMILIES[name].cases]:
            yield name, f"{case} crashed or hung"
            try:
                with backend.kernels("cuda"), backend.on_trial(BASIC, name):
                    for dtype in dtypes:
                        check_values(case, device, dtype)
            except (AssertionError, RuntimeError) as error:
                if any(words in str(error) for words in _NO_MEMORY):
                    sys.exit("the GPU has no free memory")
                yield name, _first_line(error)
                return
        yield name, None


def renew(device: torch.device) -> None:
    """Check the card in this process, and keep the verdicts."""
    families.keep(device, dict(verdicts(device, families.untried_on(device))))


def main(report: Path, device: torch.device, names: list[str]) -> None:
    """If the card is not free, it exits with the reason."""
    try:
        x = torch.ones(8, 8, 8, 8, device=device)
        (torch.conv2d(x, x) @ x[..., :1, :]).cpu()
    except RuntimeError as error:
        sys.exit(_first_line(error))
    found = Verdicts()
    for name, verdict in verdicts(device, names):
        found[name] = verdict
        report.write_text(json.dumps(found), encoding="utf-8")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


if __name__ == "__main__":
    main(Path(sys.argv[1]), torch.device(sys.argv[2]), sys.argv[3:])
