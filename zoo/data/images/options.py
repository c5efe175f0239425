"""The `data.*` keys of an image task, checked before any work starts."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from zoo.data.encoding import check_encoding
from zoo.errors import UserError
from zoo.schema import CONFIGURED, Checked, PathText, Range, Share, Text, configured

#: The keys that say how one particular root is read.
READING_KEYS = (
    *("layout", "label_pattern", "labels", "file_column", "label_column", "split_column"),
    *("encoding", "train_split", "val_split", "test_split", "group_column", "group_pattern"),
    "first_label",
)
SOURCE_KEYS = ("root", "dataset", *READING_KEYS)

_Side = Annotated[int, Range(1, 4096)]


@dataclass(frozen=True)
@configured("data/images")
class ImageOptions(Checked):
    """configs/data/images.yaml explains each key. None leaves the choice to the data."""

    prefix: ClassVar[str] = "data."

    dataset: Literal["cifar10", "cifar100", "fashion_mnist"] | None = None
    root: PathText | None = None
    layout: Literal["auto", "classes", "names"] = CONFIGURED
    label_pattern: Text | None = None
    labels: PathText | None = None
    file_column: Text | int | None = None
    label_column: Text | int | list[Text | int] | None = None
    split_column: Text | int | None = None
    encoding: Text | None = None
    train_split: Text | int | None = None
    val_split: Text | int | None = None
    test_split: Text | int | None = None
    group_column: Text | int | None = None
    group_pattern: Text | None = None
    first_label: Literal[0, 1] | None = None
    download: bool = CONFIGURED
    val_fraction: Annotated[float, Range(0, 0.9)] = CONFIGURED
    test_fraction: Annotated[float, Range(0, 0.9)] = CONFIGURED
    split_seed: Annotated[int, Range(0, 1 << 32)] = CONFIGURED
    folds: Annotated[int, Range(2, 1000)] | None = None
    fold: Annotated[int, Range(0, 999)] | None = None
    image_size: _Side | list[_Side] | None = None
    fit: Literal["crop", "squash", "pad"] | None = None
    bit_depth: Annotated[int, Range(1, 32)] | None = None
    alpha: Literal["white", "grey", "ignore"] | None = None
    batch_size: Annotated[int, Range(1, 1 << 20)] | None = None
    augment: Literal["none", "basic", "strong"] | None = None
    crop: Literal["resized", "shift", "none"] | None = None
    min_scale: Annotated[float, Range(0.001, 1)] = CONFIGURED
    flip: bool | None = None
    transform: dict | Callable | None = None
    vertical_flip: bool = CONFIGURED
    balanced: bool = CONFIGURED
    workers: Annotated[int, Range(0, 1024)] | None = None
    decoder: Literal["auto", "gpu", "cpu"] = CONFIGURED
    cache_gb: Annotated[float, Range(0, 100_000)] | None = None
    strict: bool = CONFIGURED
    max_skipped: Share = CONFIGURED

    def __post_init__(self) -> None:
        super().__post_init__()
        check_encoding(self.encoding)
        if self.val_fraction + self.test_fraction >= 1:
            raise UserError("data.val_fraction and data.test_fraction leave nothing to train on.")
        given = [key for key in READING_KEYS if getattr(self, key) != getattr(ImageOptions, key)]
        if given and (self.root is None or self.dataset):
            raise UserError(f"data.{given[0]} needs data.root to be a folder of your own pictures.")
        sources = [key for key in ("layout", "label_pattern", "labels") if key in given]
        if len(sources) > 1 and (self.labels or self.layout == "classes"):
            raise UserError(
                f"data.{sources[0]} and data.{sources[-1]} both say where the labels are. Drop one."
            )
        if len(set(self.split_names.values())) < len(self.split_names):
            raise UserError("data.train_split, data.val_split and data.test_split must differ.")
        check_folds(self.folds, self.fold)
        if self.label_column == []:
            raise UserError("data.label_column is an empty list. Name a column, or leave it out.")
        check_pattern("label", self.label_pattern)
        check_pattern("group", self.group_pattern)

    @property
    def label_columns(self) -> list[str | int]:
        wanted = self.label_column
        return [] if wanted is None else [wanted] if isinstance(wanted, str | int) else list(wanted)

    @property
    def batch(self) -> int:
        """`batch_size`, or its value where no recipe has chosen one."""
        return self.batch_size or 64

    @property
    def split_names(self) -> dict[str, str]:
        """What the data calls each split, for those that the user has named."""
        names = {"train": self.train_split, "val": self.val_split, "test": self.test_split}
        return {split: str(name) for split, name in names.items() if name is not None}


def check_folds(folds: int | None, fold: int | None) -> None:
    if fold is not None and not folds:
        raise UserError("data.fold needs data.folds, the number of folds.")
    if folds and (fold or 0) >= folds:
        raise UserError(f"With data.folds={folds}, data.fold is from 0 to {folds - 1}.")


def check_pattern(what: str, pattern: str | None) -> None:
    """`what` is "label" or "group"."""
    if pattern is None or (what, pattern.lower()) == ("group", "none"):
        return
    try:
        groups = re.compile(pattern).groups
    except re.error as error:
        raise UserError(f"data.{what}_pattern is no regular expression: {error}.") from None
    if not groups:
        raise UserError(f"data.{what}_pattern needs brackets around the {what}, as in ^(.+)_.")


def read_by_us(keys: Mapping[str, Any]) -> bool:
    """Whether a run's `data.*` keys are these options, and not those of a user's module."""
    return "val_fraction" in keys and "_target_" not in keys
