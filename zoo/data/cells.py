"""What passes from a source of data to a task: raw cells, of which the task makes targets."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from zoo.errors import UserError

# What Excel, in several languages, and LibreOffice save for a formula that failed.
_FAILED_FORMULA = re.compile(r"#(N/[A-Z]|NV|[¡¿]?[A-Z/0]+[!?])|Err:5\d\d")


@dataclass(frozen=True)
class Cells:
    """The labels of some samples as they were written.

    Attributes:
        columns: The headings.
        texts: The distinct cells. An empty one is "", and a list is JSON.
        codes: Of shape (samples, columns), indexing `texts`.
        origin: The table, shard or folder, for messages.
        lines: Each sample's line in a table.
        in_paths: Whether the labels are names of folders or files. Such a name is never a gap.
        order: How classes are numbered: by name, by value if all are numbers, or as in `texts`.
    """

    columns: list[str]
    texts: list[str]
    codes: np.ndarray
    origin: str
    lines: np.ndarray | None = None
    in_paths: bool = False
    order: Literal["name", "number", "given"] = "name"

    @classmethod
    def of(
        cls, columns: list[str], cells: Sequence[Sequence[str]], origin: object, **fields: Any
    ) -> Self:
        """From the `cells` of each column."""
        texts: dict[str, int] = {}
        codes = [[texts.setdefault(cell, len(texts)) for cell in column] for column in cells]
        return cls(columns, list(texts), np.array(codes, np.int32).T, str(origin), **fields)

    def __len__(self) -> int:
        return len(self.codes)

    def take(self, samples: np.ndarray) -> Self:
        lines = None if self.lines is None else self.lines[samples]
        used, codes = np.unique(self.codes[samples], return_inverse=True)
        codes = codes.reshape(len(samples), self.codes.shape[1]).astype(np.int32)
        return replace(self, texts=[self.texts[i] for i in used], codes=codes, lines=lines)

    def where(self, sample: int, column: int = 0) -> str:
        if self.in_paths:
            return self.origin
        row = f"sample {sample + 1}" if self.lines is None else f"line {self.lines[sample]}"
        return f"{self.origin}, {row}, column '{self.columns[column]}'"

    def first(self, text: str) -> str:
        """Where `text` first stands."""
        sample, column = np.argwhere(self.codes == self.texts.index(text))[0]
        return self.where(int(sample), int(column))

    def check_formulas(self, known: Collection[str] = ()) -> None:
        """Refuse a spreadsheet's error value, unless it is the name of a `known` output."""
        for text in filter(_FAILED_FORMULA.fullmatch, self.texts):
            if text not in known:
                raise UserError(
                    f"{self.first(text)}: the label is {text}. Mend its formula, or empty the cell."
                )


class Labels(NamedTuple):
    """What a model learns. The samples that are not `labelled` are left out.

    `values` are int64 of shape (samples,), which index `names`, or floats of shape
    (samples, names), with NaN where one is missing.
    """

    names: list[str]
    values: np.ndarray
    labelled: np.ndarray


#: Takes the cells, and the names that are known: the model's, or else the training split's.
#: Where some are known, values of two dimensions have a column for each of them.
MakeTargets = Callable[[Cells, Sequence[str]], Labels]


def cell_of(value: Any) -> str:
    """A value from JSON or Parquet as a table would hold it."""
    if isinstance(value, list):
        if len(value) == 1:
            return cell_of(value[0])
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value).strip()
