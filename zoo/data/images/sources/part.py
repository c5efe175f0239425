"""What a source of pictures is asked, and what it gives."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from zoo.data.cells import Cells
from zoo.data.groups import Groups
from zoo.data.images.options import ImageOptions
from zoo.data.images.sources.splits import Split
from zoo.data.rules import RULES, Rules


@dataclass(frozen=True)
class Request:
    """Folders and labels that are named as a model's `classes` are classes, whatever they seem.

    Only for a `new_run` must a table that lies beside class folders be accounted for.
    """

    options: ImageOptions
    classes: Collection[str] = ()
    rules: Rules = RULES
    new_run: bool = True


@dataclass(frozen=True)
class Part:
    """`pictures` that have no labels yet, their raw `cells`, and an `account` of the reading."""

    pictures: Split
    cells: Cells
    account: str
    groups: list[Groups] = field(default_factory=list)


#: The splits of some data, or the one part "all" if it is undivided. A function reads its part.
Source = dict[str, Part | Callable[[], Part]]
