"""From what a recipe or a program names as data to one stream of rows."""

import copy
import pickle
from collections.abc import Collection, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

from torch.utils.data import ConcatDataset, IterableDataset, Subset

from ...randomness import preserved_randomness
from ..config import Source
from .cells import DataError, column_name
from .files.arrow_rows import is_dataset, is_from_datasets, read_dataset, without_nulls
from .files.folders import open_split
from .files.readers import checked_rows, read_rows
from .formats import FORMS, Cells, Forms, Row


def read_sources(
    sources: Source | list[Source], forms: Forms, ignored: Collection[str], split: str
) -> Iterator[Row]:
    for source in sources if isinstance(sources, list) else [sources]:
        is_file = isinstance(source, Path) and not source.is_dir()
        found: Any = (
            [source] if is_file else open_split(source, "train" if split == "train" else None)
        )
        if isinstance(found, list):
            for file in found:
                yield from read_rows(file, forms, ignored)
        else:
            yield from checked_rows(read_dataset(found, describe_sources(source)), forms, ignored)


def describe_sources(sources: Source | list[Source]) -> str:
    if isinstance(sources, list):
        return f"{describe_sources(sources[0])} and {len(sources) - 1} more"
    return sources.name if isinstance(sources, Path) else f"{sources.dataset}:{sources.split}"


def first_columns(data: Any) -> set[str]:
    """The columns of data that may be rows to tokenise. Other data has none.

    A stream or a torch dataset that has `input_ids` makes its own examples, maybe anew each time.
    """
    is_table = isinstance(data, list | tuple) or is_dataset(data)
    with preserved_randomness():
        first = _first_item(data)
    columns = {column_name(str(key)) for key in first} if isinstance(first, Mapping) else set()
    return columns if is_table or "input_ids" not in columns else set()


def _first_item(data: Any) -> Any:
    if is_dataset(data):  # whatever format it is set to
        return next((dict(cells) for _, cells in read_dataset(data, "")), None)
    if not isinstance(data, IterableDataset):
        return next(_items(data), None)
    try:
        duplicate = copy.deepcopy(data)  # the stream itself may never give that item again
    except (TypeError, RuntimeError, pickle.PicklingError):  # it holds a generator or an open file
        return None
    return next(iter(duplicate), None)


def _items(data: Any) -> Iterator[Any]:
    if isinstance(data, IterableDataset):
        return iter(data)
    if hasattr(data, "itertuples"):  # a data frame
        return (dict(zip(data.columns, row, strict=True)) for row in data.itertuples(index=False))
    is_indexed = (
        isinstance(data, Sized) and hasattr(data, "__getitem__") and not hasattr(data, "keys")
    )
    return (data[index] for index in range(len(data) if is_indexed else 0))


def read_given(data: Any, name: str, forms: Forms, ignored: Collection[str]) -> Iterator[Row]:
    """The rows of a list, a data frame, or a dataset or a stream of torch or `datasets`."""
    rows = read_dataset(data, name) if is_dataset(data) else _cells(data, name)
    if "input_ids" in first_columns(data):  # `Dataset.map` keeps the text that they were made from
        texts = {column for form in FORMS for column in form} - {"input_ids"}
        rows = ((where, [cell for cell in row if cell[0] not in texts]) for where, row in rows)
    return checked_rows(rows, forms, ignored)


def _cells(data: Any, name: str) -> Iterator[Cells]:
    has_fillers = _wraps_datasets(data)
    for number, row in enumerate(_items(data), 1):
        if not isinstance(row, Mapping):
            raise DataError(f"{name}, row {number}: a row is a dict, not {row!r:.60}.")
        cells = {key: without_nulls(cell) for key, cell in row.items()} if has_fillers else row
        yield f"{name}, row {number}", cells.items()


def _wraps_datasets(data: Any) -> bool:
    if isinstance(data, ConcatDataset):
        return any(map(_wraps_datasets, data.datasets))
    return _wraps_datasets(data.dataset) if isinstance(data, Subset) else is_from_datasets(data)
