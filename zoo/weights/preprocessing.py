"""How a picture becomes a model's input. It travels with the weights."""

from dataclasses import asdict, dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Preprocessing:
    """Resize the short side, crop the centre, scale to 0–1, then `(x - mean) / std`.

    With `bgr` the channels are reversed first, and `mean` and `std` are in that order.
    """

    size: int = 224
    resize: int = 256
    interpolation: str = "bilinear"
    antialias: bool = True
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    bgr: bool = False

    def to_dict(self) -> dict[str, Any]:
        """Primitives only, for a checkpoint or JSON."""
        return {**asdict(self), "mean": list(self.mean), "std": list(self.std)}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        return cls(**{**fields, "mean": tuple(fields["mean"]), "std": tuple(fields["std"])})
