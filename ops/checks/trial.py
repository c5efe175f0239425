"""The process in which `ops/runtime/families.py` checks kernels: REPORT DEVICE FAMILY..."""

import json
import sys
from pathlib import Path

import torch

from zoo.ops.checks import all_cases
from zoo.ops.checks.harness import check_values
from zoo.ops.runtime import backend, card
from zoo.ops.runtime.families import BASIC, FAMILIES, Verdicts

# What CUDA, cuDNN and cuBLAS say when another program has the card's memory.
_NO_MEMORY = ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED")


def main(report: Path, device: torch.device, names: list[str]) -> None:
    """Write the verdicts up to the first failure, after which the GPU may be of no more use.

    At every moment the report holds what is true if the process goes no further. If the card is
    not free, it exits with the reason.
    """
    cases, verdicts = {case.name: case for case in all_cases(large=True)}, Verdicts()
    lacking = torch.bfloat16 if card.of(device).architecture < 80 else None

    def write(name: str, verdict: str | None) -> None:
        verdicts[name] = verdict
        report.write_text(json.dumps(verdicts), encoding="utf-8")

    try:
        x = torch.ones(8, 8, 8, 8, device=device)
        (torch.conv2d(x, x) @ x[..., :1, :]).cpu()
    except RuntimeError as error:
        sys.exit(_first_line(error))
    for name in names:
        dtypes = [dtype for dtype in FAMILIES[name].dtypes if dtype != lacking]
        with backend.kernels("cuda"), backend.on_trial(BASIC, name):
            for case in [cases[each] for each in FAMILIES[name].cases]:
                write(name, f"{case} crashed or hung")
                try:
                    for dtype in dtypes:
                        check_values(case, device, dtype)
                except (AssertionError, RuntimeError) as error:
                    if any(words in str(error) for words in _NO_MEMORY):
                        sys.exit("it has no free memory")
                    write(name, _first_line(error))
                    return
        write(name, None)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


if __name__ == "__main__":
    main(Path(sys.argv[1]), torch.device(sys.argv[2]), sys.argv[3:])
