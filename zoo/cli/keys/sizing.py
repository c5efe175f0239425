"""The `sizing.*` keys, with which a recipe suits the data. configs/train.yaml explains them."""

from dataclasses import dataclass
from typing import Annotated

from zoo.errors import UserError, unknown_name
from zoo.schema import Checked, Count, Range, field_types


@dataclass(frozen=True)
class Row(Checked):
    prefix = "sizing.rows: "

    epochs: Count
    batch_size: Count | None = None
    min_pictures: Count = 1
    max_side: Count | None = None


@dataclass(frozen=True)
class Sizing(Checked):
    prefix = "sizing."

    rows: list[dict]
    small_side: Annotated[int, Range(0, 4096)]
    strong_epochs: Count | None

    def __post_init__(self) -> None:
        super().__post_init__()
        for row in self.rows:
            for key in row.keys() - field_types(Row).keys():
                raise unknown_name("key of sizing.rows", str(key), field_types(Row))
            if "epochs" not in row:
                raise UserError("Each of sizing.rows needs epochs.")
            Row(**row)
        if self.rows and self.rows[0].keys() & {"min_pictures", "max_side"}:
            raise UserError("The first of sizing.rows is for any data. Leave out its conditions.")
