"""The results of a run, as they are kept in `results.json`."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from zoo.bench.workers import Record
from zoo.weights.checkpoint import replacing

Row = dict[str, Record]
"""The records of one name and precision, by side."""


@dataclass
class Results:
    suite: str
    machine: dict[str, str]
    ceilings: dict[str, Any]
    command: str = ""
    records: list[Record] = field(default_factory=list)

    def rows(self) -> dict[str, dict[str, Row]]:
        """The timings by precision, then name, each in the order of its first record."""
        rows: dict[str, dict[str, Row]] = defaultdict(lambda: defaultdict(dict))
        for record in self.records:
            if record["side"] != "profile":
                rows[record["precision"]][record["name"]][record["side"]] = record
        return rows

    def save(self, file: Path) -> None:
        with replacing(file) as stream:
            stream.write(f"{json.dumps(asdict(self), indent=1)}\n".encode())


def speedup(row: Row, peer: str) -> float | None:
    """How many times as fast as `peer` we are, where both were timed."""
    ours, theirs = row.get("ours", {}).get("ms"), row.get(peer, {}).get("ms")
    return theirs / ours if ours and theirs else None
