"""What an evaluation collects: sums over its batches, and rows for its samples."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from zoo.training.distributed import Ranks


class Tally:
    """Nothing waits for the device until `gather`."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}
        self._columns: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, sums: Mapping[str, Tensor | float]) -> None:
        for name, value in sums.items():
            self._sums[name] = torch.as_tensor(value).double() + self._sums.get(name, 0)

    def keep(self, **columns: Tensor) -> None:
        """Without a column "sample", the ranks are taken to have had the samples in turn."""
        for name, column in columns.items():
            self._columns[name].append(column)

    def gather(self, ranks: Ranks) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The sums and the rows of all ranks, on the CPU. Every rank must call this.

        The rows are in the samples' order, so that no result depends on the number of ranks.
        """
        mine = {name: torch.cat(parts).cpu() for name, parts in self._columns.items()}
        if mine:
            count = len(next(iter(mine.values())))
            mine.setdefault("sample", ranks.rank + ranks.size * torch.arange(count))
        shares = ranks.gather(({name: value.cpu() for name, value in self._sums.items()}, mine))
        total = Tally()
        for sums, rows in shares:
            total.add(sums)
            total.keep(**rows)
        rows = {name: torch.cat(parts) for name, parts in total._columns.items()}
        order = rows["sample"].argsort(stable=True) if rows else None
        return total._sums, {name: column[order] for name, column in rows.items()}
