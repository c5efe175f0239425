"""How a picture becomes a model's input. It travels with the weights."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any, Literal, Self

from zoo.errors import UserError, unknown_name
from zoo.schema import Checked, Range

_Side = Annotated[int, Range(1, 8192)]
_Deviation = Annotated[float, Range(above=0)]


@dataclass(frozen=True)
class PreprocessingKeys(Checked):
    """The `preprocessing.*` keys. None keeps what the weights say."""

    prefix = "preprocessing."

    size: _Side | list[_Side] | None = None
    resize: _Side | None = None
    interpolation: Literal["bilinear", "bicubic"] | None = None
    antialias: bool | None = None
    mean: float | list[float] | None = None
    std: _Deviation | list[_Deviation] | None = None
    bgr: bool | None = None
    fit: Literal["crop", "squash", "pad"] | None = None
    bit_depth: Annotated[int, Range(1, 32)] | None = None
    alpha: Literal["white", "grey", "ignore"] | None = None


def states_scale(keys: Mapping[str, Any]) -> bool:
    """Whether `preprocessing.*` keys say how pixels become a model's numbers."""
    return keys.get("mean") is not None and keys.get("std") is not None


@dataclass(frozen=True)
class Preprocessing:
    """Resize the short side, crop the centre, scale to 0–1, then `(x - mean) / std`.

    Attributes:
        size: The side of a square input, or a height and a width.
        resize: What the short side of `size` is cropped from. The other side is in proportion.
        bgr: The channels are reversed first, and `mean` and `std` are in that order.
        fit: `crop` as above. The others keep the whole picture, and ignore `resize`: `squash`
            stretches it, and `pad` centres it on black.
        bit_depth: How many bits of a deep picture are in use. None means 16, or 0 to 1 for floats.
        alpha: Transparency shows `white` or `grey`, or a fourth band is dropped with `ignore`.
    """

    size: int | tuple[int, int] = 224
    resize: int = 256
    interpolation: str = "bilinear"
    antialias: bool = True
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    bgr: bool = False
    fit: str = "crop"
    bit_depth: int | None = None
    alpha: str = "white"

    @property
    def shape(self) -> tuple[int, int]:
        """The input's height and width."""
        return (self.size, self.size) if isinstance(self.size, int) else self.size

    def describe_size(self) -> str:
        return f"{self.size} px" if isinstance(self.size, int) else "{}×{} px".format(*self.size)

    def with_keys(self, keys: Mapping[str, Any] | None) -> Self:
        """Lay `PreprocessingKeys` over these. A new size alone keeps the share that is cropped.

        A size that is not square is chosen for the pictures' sake, so it keeps them whole.
        """
        for key in (keys or {}).keys() - vars(self).keys():
            raise unknown_name("preprocessing key", key, vars(self))
        checked = vars(PreprocessingKeys(**(keys or {})))
        given = {key: value for key, value in checked.items() if value is not None}
        for key in given.keys() & {"mean", "std"}:
            values = given[key] if isinstance(given[key], list | tuple) else [given[key]]
            if len(values) not in (1, 3):
                raise UserError(f"preprocessing.{key} takes one number or three, not {values}.")
            given[key] = tuple(map(float, values)) * (3 // len(values))
        if isinstance(sides := given.get("size"), list | tuple):
            if len(sides) != 2:
                raise UserError(f"An image size is one number or [height,width], not {sides}.")
            given["size"] = sides[0] if sides[0] == sides[1] else tuple(sides)
            if sides[0] != sides[1] and isinstance(self.size, int) and self.fit == "crop":
                given.setdefault("fit", "squash")
        size = min(replace(self, **given).shape)
        result = replace(self, **{"resize": round(size * self.resize / min(self.shape)), **given})
        if "resize" in given and result.resize < size:
            raise UserError(f"preprocessing.resize={result.resize} is below the size, {size}.")
        return result

    def to_dict(self) -> dict[str, Any]:
        """Primitives only, for a checkpoint or JSON."""
        return {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items()}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        values: dict[str, Any] = {k: tuple(v) for k, v in fields.items() if isinstance(v, list)}
        return cls(**fields | values)
