"""The `data.*` keys of the tasks on text, checked before any work starts."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from zoo.data.encoding import check_encoding
from zoo.schema import CONFIGURED, Checked, Count, PathText, Text, configured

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
