"""The results of a run, as they are kept in `results.json`."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from zoo.bench.workers import Record
from zoo.errors import UserError
from zoo.weights.checkpoint import replacing

_MAX_BYTES = 50_000_000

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


def load_results(path: Path) -> Results:
    """Read a `results.json` of up to 50 MB, or the one in a folder."""
    file = path / "results.json" if path.is_dir() else path
    try:
        if file.stat().st_size > _MAX_BYTES:
            raise ValueError
        results = Results(**json.loads(file.read_bytes()))
        results.rows()
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from None
    except (ValueError, TypeError, KeyError, RecursionError):
        raise UserError(f"{file} is not a results.json that `zoo bench` wrote.") from None
    return results


def speedup(row: Row, peer: str) -> float | None:
    """How many times as fast as `peer` we are, where both were timed."""
    ours, theirs = row.get("ours", {}).get("ms"), row.get(peer, {}).get("ms")
    return theirs / ours if ours and theirs else None
