"""Rows from Parquet files and from `datasets`, with the values that were put in."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ....config.imports import import_extra
from ..cells import DataError
from ..formats import Cells

_BATCH_ROWS = 64


def read_parquet(path: Path) -> Iterator[Cells]:
    arrow, parquet = import_extra("pyarrow", "hf"), import_extra("pyarrow.parquet", "hf")
    try:
        with path.open("rb") as raw:
            file = parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
            yield from _cells(file.iter_batches(_BATCH_ROWS, use_threads=False), str(path))
    except arrow.ArrowException as error:
        raise DataError(f"{path} is not a whole Parquet file: {error}") from None


def is_dataset(data: Any) -> bool:
    """Whether it is a `datasets.Dataset`, without importing that library."""
    return is_from_datasets(data) and hasattr(data, "format")


def is_from_datasets(data: Any) -> bool:
    return any(cls.__module__.startswith("datasets.") for cls in type(data).__mro__)


def without_nulls(value: Any) -> Any:
    """Arrow gives each object all the keys of its column, and fills those it lacked with null."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def read_dataset(dataset: Any, name: str) -> Iterator[Cells]:
    if dataset.format["type"] == "custom":  # its rows are what its transform makes of them
        return ((f"{name}, row {number}", row.items()) for number, row in enumerate(dataset, 1))
    return _cells(dataset.with_format("arrow").iter(_BATCH_ROWS), name)


def _cells(batches: Iterable[Any], name: str) -> Iterator[Cells]:
    number = 0
    for batch in batches:
        columns = [_restored_column(column) for column in batch.columns]
        for values in zip(*columns, strict=True):
            number += 1
            yield f"{name}, row {number}", zip(batch.schema.names, values, strict=True)


def _restored_column(column: Any) -> list[Any]:
    values: list[Any] = column.to_pylist()
    if any(word in str(column.type) for word in ("struct", "json")):
        return [_restored(value, column.type) for value in values]
    return values


def _restored(value: Any, kind: Any) -> Any:
    """Arrow gives each object all the keys of its column, and has mixed values as JSON text."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict):
        filled = {key: item for key, item in value.items() if item is not None}
        return {key: _restored(item, kind.field(key).type) for key, item in filled.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_restored(item, kind.value_type) for item in value]
    return value
