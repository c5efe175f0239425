"""What every suite is told about a run."""

from dataclasses import dataclass

import torch

from zoo.bench.machine import Ceilings

SIDES = ("ours", "eager", "compiled")


@dataclass(frozen=True)
class Settings:
    device: torch.device
    ceilings: Ceilings
    precisions: tuple[str, ...]
    sides: tuple[str, ...] = SIDES
    compile_for: tuple[str, ...] | None = None
    """The precisions in which the compiled peer runs; all of them by default."""
    kernels: str = "auto"
    seconds: float = 0.2
    """How long to time each side for."""
    strict: bool = True
    """Refuse to time our side where it disagrees with the peer."""
    profile: bool = False

    def sides_for(self, precision: str) -> list[str]:
        compiled = self.compile_for is None or precision in self.compile_for
        return [side for side in SIDES if side in self.sides and (compiled or side != "compiled")]
