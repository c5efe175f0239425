"""The `data.*` keys of the tasks on text, checked before any work starts."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from zoo.data.encoding import check_encoding
from zoo.data.images.options import check_folds, check_pattern
from zoo.errors import UserError
from zoo.schema import CONFIGURED, Checked, Count, PathText, Range, Text, configured

Unit = Literal["chars", "words", "subwords"]


@dataclass(frozen=True)
@configured("data/text")
class TextOptions(Checked):
    """configs/data/text.yaml explains each key."""

    prefix: ClassVar[str] = "data."

    root: PathText | None = CONFIGURED
    tokens: Unit | None = CONFIGURED
    batch_size: Count = CONFIGURED
    steps: Count = CONFIGURED
    max_vocabulary: Count | None = CONFIGURED
    encoding: Text | None = CONFIGURED
    lowercase: bool | None = CONFIGURED

    def __post_init__(self) -> None:
        super().__post_init__()
        check_encoding(self.encoding)


@dataclass(frozen=True)
@configured("data/labelled_text")
class LabelledTextOptions(Checked):
    """configs/data/labelled_text.yaml explains each key."""

    prefix: ClassVar[str] = "data."

    root: PathText | None = CONFIGURED
    text_column: Text | int | None = CONFIGURED
    label_column: Text | int | list[Text | int] | None = CONFIGURED
    split_column: Text | int | None = CONFIGURED
    group_column: Text | int | None = CONFIGURED
    group_pattern: Text | None = CONFIGURED
    encoding: Text | None = CONFIGURED
    val_fraction: Annotated[float, Range(0, 0.9)] = CONFIGURED
    test_fraction: Annotated[float, Range(0, 0.9)] = CONFIGURED
    split_seed: Annotated[int, Range(0, 1 << 32)] = CONFIGURED
    folds: Annotated[int, Range(2, 1000)] | None = CONFIGURED
    fold: Annotated[int, Range(0, 999)] | None = CONFIGURED
    tokens: Unit | None = CONFIGURED
    lowercase: bool | None = CONFIGURED
    max_vocabulary: Count | None = CONFIGURED
    batch_size: Count = CONFIGURED

    def __post_init__(self) -> None:
        super().__post_init__()
        check_folds(self.folds, self.fold)
        check_pattern("group", self.group_pattern)
        if self.val_fraction + self.test_fraction >= 1:
            raise UserError("data.val_fraction and data.test_fraction leave nothing to train on.")
        check_encoding(self.encoding)
