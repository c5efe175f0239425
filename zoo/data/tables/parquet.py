"""Parquet files as Hugging Face publishes them, read a few rows at a time."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from zoo.data.cells import cell_of
from zoo.data.tables.table import Table
from zoo.errors import UserError

_BUFFER_BYTES = 1 << 20


@contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    """A `pyarrow.parquet.ParquetFile` that holds no whole row group in memory."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(
            f"{path} is Parquet, which needs `pip install 'fusezoo[parquet]'`."
        ) from None
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            yield file
    except pyarrow.ArrowException as error:
        raise UserError(f"The Parquet file {path} is damaged: {error} Fetch it again.") from error


def binary_columns(file: Any) -> list[str]:
    """The columns that hold bytes, by themselves or as `{bytes, path}`."""
    return [field.name for field in file.schema_arrow if "binary" in str(field.type)]


def read_parquet(paths: Sequence[Path]) -> Table:
    """The rows of all `paths`, less the columns of bytes. Class numbers become their names."""
    columns: dict[str, list[str]] = {}
    declared: dict[str, list[str]] = {}
    count = 0
    for path in paths:
        with open_parquet(path) as file:
            schema, binary = file.schema_arrow, binary_columns(file)
            header = [name for name in schema.names if name not in binary]
            columns = columns or {name: [] for name in header}
            if set(header) != columns.keys():
                raise UserError(f"{path} has other columns than {paths[0]}. Keep one data set.")
            info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
            names = {name: _class_names(info.get("features", {}).get(name)) for name in header}
            declared |= {name: found for name, found in names.items() if found}
            for batch in file.iter_batches(4096, columns=header, use_threads=False):
                for name, values in batch.to_pydict().items():
                    columns[name] += (cell_of(_named(v, names[name], path)) for v in values)
            count += file.metadata.num_rows
    header = list(columns)
    class_names = {header.index(name): found for name, found in declared.items()}
    where = paths[0].with_name(f"{paths[0].name} and on") if paths[1:] else paths[0]
    lines = list(range(1, count + 1))
    return Table(where, "Parquet", header, list(columns.values()), lines, class_names)


def _class_names(feature: Any) -> list[str]:
    """Those of a `ClassLabel`, or of a list of them."""
    if isinstance(feature, list) and feature:
        return _class_names(feature[0])
    if isinstance(feature, dict):
        found = feature.get("names") if feature.get("_type") == "ClassLabel" else None
        return found or _class_names(feature.get("feature"))
    return []


def _named(value: Any, names: list[str], path: Path) -> Any:
    if not names or value is None:
        return value
    if isinstance(value, list):
        return [_named(item, names, path) for item in value]
    if value >= len(names):
        raise UserError(f"{path} has the label {value}, and names only {len(names)} classes.")
    return names[value] if value >= 0 else None
