"""From what a recipe or a program names as data to one stream of rows."""

import copy
import pickle
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from ...data.combinations import Mix
from ...randomness import preserved_randomness
from ..config import Source
from .cells import DataError, column_name
from .files.arrow_rows import is_dataset, is_from_datasets, read_dataset, without_nulls
from .files.folders import open_split
from .files.readers import checked_rows, read_rows
from .formats import FORMS, Cells, Forms, Row


def read_sources(
    sources: Source | list[Source],
    forms: Forms,
    ignored: Collection[str],
    split: str,
    streaming: bool,
) -> Iterator[Row]:
    for source in sources if isinstance(sources, list) else [sources]:
        is_file = isinstance(source, Path) and not source.is_dir()
        default_split = "train" if split == "train" else None
        found: Any = [source] if is_file else open_split(source, default_split, streaming)
        if isinstance(found, list):
            for file in found:
                yield from read_rows(file, forms, ignored)
        else:
            folder = source if isinstance(source, Path) else Path(source.dataset)
            yield from checked_rows(_cells(found, describe_sources(source)), forms, ignored, folder)


def describe_sources(sources: Source | list[Source]) -> str:
    if isinstance(sources, list):
        return f"{describe_sources(sources[0])} and {len(sources) - 1} more"
    return sources.name if isinstance(sources, Path) else f"{sources.dataset}:{sources.split}"


def first_columns(data: Any) -> set[str]:
    """The columns of data that may be rows to tokenise. Other data has none.

    A stream or a torch dataset that has `input_ids` makes its own examples, maybe anew each time.
    """
    if isinstance(data, Mix):
        return set().union(*map(first_columns, data.parts))
    is_table = isinstance(data, list | tuple) or is_dataset(data)
    with preserved_randomness():
        first = _first_item(data)
    columns = {column_name(str(key)) for key in first} if isinstance(first, Mapping) else set()
    return columns if is_table or "input_ids" not in columns else set()


def comes_as_stream(data: Any) -> bool:
    """Whether it can only be read from its start."""
    is_plain = isinstance(data, Iterable) and not hasattr(data, "__getitem__")
    return isinstance(data, IterableDataset) or (is_plain and not isinstance(data, DataLoader))


def _first_item(data: Any) -> Any:
    if is_dataset(data):  # whatever format it is set to
        return next((dict(cells) for _, cells in read_dataset(data, "")), None)
    if not comes_as_stream(data):
        return next(_items(data), None)
    try:
        duplicate = copy.deepcopy(data)  # the stream itself may never give that item again
    except (TypeError, RuntimeError, pickle.PicklingError):  # it holds a generator or an open file
        return None
    return next(iter(duplicate), None)


def _items(data: Any) -> Iterator[Any]:
    if comes_as_stream(data):
        return (item for item in data)
    if hasattr(data, "itertuples"):  # a data frame
        return (dict(zip(data.columns, row, strict=True)) for row in data.itertuples(index=False))
    is_indexed = (
        isinstance(data, Sized) and hasattr(data, "__getitem__") and not hasattr(data, "keys")
    )
    return (data[index] for index in range(len(data) if is_indexed else 0))


def read_given(
    data: Any, name: str, forms: Forms, ignored: Collection[str], epoch: int = 0
) -> Iterator[Row]:
    """The rows of a list, a data frame, or a dataset or a stream of torch or `datasets`."""
    if comes_as_stream(data):
        data = copy.deepcopy(data)  # so that each reading begins at the first row
        if hasattr(data, "set_epoch"):
            data.set_epoch(epoch)
    rows = _cells(data, name)
    if "input_ids" in first_columns(data):  # `Dataset.map` keeps the text that they were made from
        texts = {column for form in FORMS for column in form} - {"input_ids"}
        rows = ((where, [cell for cell in row if cell[0] not in texts]) for where, row in rows)
    return checked_rows(rows, forms, ignored)


def _cells(data: Any, name: str) -> Iterator[Cells]:
    if is_dataset(data):
        yield from read_dataset(data, name)
        return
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
