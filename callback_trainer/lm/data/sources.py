"""From what a recipe or a program names as data to one stream of rows."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..config import Source
from .cells import DataError, column_name
from .files.arrow_rows import is_dataset, load_dataset, read_dataset
from .files.readers import checked_rows, read_rows
from .formats import FORMS, Cells, Forms, Row


def read_sources(sources: Source | list[Source], forms: Forms, split: str) -> Iterator[Row]:
    for source in sources if isinstance(sources, list) else [sources]:
        if isinstance(source, Path) and not source.is_dir():
            yield from read_rows(source, forms)
        else:
            dataset = load_dataset(source, "train" if split == "train" else None)
            yield from checked_rows(read_dataset(dataset, describe_sources(source)), forms)


def describe_sources(sources: Source | list[Source]) -> str:
    if isinstance(sources, list):
        return f"{describe_sources(sources[0])} and {len(sources) - 1} more"
    return sources.name if isinstance(sources, Path) else f"{sources.dataset}:{sources.split}"


def first_columns(data: Any) -> set[str]:
    """The columns of data that is a sequence of dicts. Other data has none."""
    if not (isinstance(data, list | tuple) or is_dataset(data)):
        return set()
    first = data[0] if len(data) else None
    return set(map(column_name, first)) if isinstance(first, Mapping) else set()


def read_given(data: Any, name: str, forms: Forms) -> Iterator[Row]:
    """The rows of a `datasets.Dataset` or a list."""
    rows = read_dataset(data, name) if is_dataset(data) else _cells(data, name)
    if "input_ids" in first_columns(data):  # `Dataset.map` keeps the text that they were made from
        texts = {column for form in FORMS for column in form} - {"input_ids"}
        rows = ((where, [cell for cell in row if cell[0] not in texts]) for where, row in rows)
    return checked_rows(rows, forms)


def _cells(rows: Iterable[Any], name: str) -> Iterator[Cells]:
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise DataError(f"{name}, row {number}: a row is a dict, not {row!r:.60}.")
        yield f"{name}, row {number}", row.items()
