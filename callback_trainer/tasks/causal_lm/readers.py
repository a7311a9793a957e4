"""Files of examples, as a stream of checked rows."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ...config.imports import import_extra
from .json_rows import read_json
from .lines import read_lines
from .rows import (
    FORMS,
    MAX_ROW_CHARACTERS,
    DataError,
    Forms,
    Row,
    column_name,
    describe_forms,
    forms_among,
    make_row,
    too_long,
)

Cells = tuple[str, Iterable[tuple[Any, Any]]]
_HEADER_WITHIN = 20
_NO_DELIMITER = "\udc80"  # never in a line that was read


def read_rows(path: Path, forms: Forms = FORMS) -> Iterator[Row]:
    suffix = path.suffix.lower()
    if suffix not in _READERS:
        raise DataError(f"{path} is of no known kind. Its name must end in {', '.join(_READERS)}.")
    try:
        for where, cells in _READERS[suffix](path, forms):
            if (row := make_row(cells, where, forms)) is not None:
                yield row
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}.") from None


def _read_text(path: Path, forms: Forms) -> Iterator[Cells]:
    for number, line in enumerate(read_lines(path), 1):
        yield f"{path}, line {number}", [("text", line.rstrip())]


def _read_table(path: Path, forms: Forms) -> Iterator[Cells]:
    lines = read_lines(path)
    head = list(itertools.islice(lines, _HEADER_WITHIN))
    above, header, dialect = _find_header(head, path, forms)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    reader = csv.reader(itertools.chain(head[above + 1 :], lines), strict=True, **dialect)
    while True:
        where = f"{path}, line {above + 2 + reader.line_num}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(where) from None
            raise DataError(
                f'{where}: a quoted cell is not closed properly. Put the whole cell in "quotes", '
                "and double each quote inside it."
            ) from None
        if not "".join(cells).strip() or list(map(column_name, cells)) == header:
            continue  # files that were joined repeat their header
        named = max(index for index, name in enumerate(header) if name) + 1
        if len(cells) < named or "".join(cells[named:]).strip():
            raise DataError(
                f"{where}: the row has {len(cells)} cells, and the header {named}. Put a cell that "
                f'holds {dialect["delimiter"]!r} or a line break in "quotes".'
            )
        yield where, zip(header, cells, strict=False)


def _find_header(
    head: list[str], path: Path, forms: Forms
) -> tuple[int, list[str], dict[str, Any]]:
    """The line that names the most columns of a row's forms, whatever titles stand above it."""
    found = []
    for (index, line), delimiter in itertools.product(enumerate(head), "\t,;|"):
        spaced = f"{delimiter} " in line and delimiter != "\t"
        cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
        names = list(map(column_name, cells))
        if matched := forms_among(names, forms):
            # A single column needs no delimiter, and spreadsheets then leave commas unquoted.
            dialect = {"delimiter": delimiter if len(names) > 1 else _NO_DELIMITER}
            dialect["skipinitialspace"] = spaced  # type: ignore[assignment]
            found.append((-len(matched[-1]), index, names, dialect))
    if not found:
        first = next((line.strip() for line in head if line.strip()), "nothing")
        raise DataError(
            f"{path}, line 1: no header in the first {_HEADER_WITHIN} lines names "
            f"{describe_forms(forms)}. The file starts with {first!r:.80}."
        )
    return min(found, key=lambda candidate: candidate[:2])[1:]


def _read_parquet(path: Path, forms: Forms) -> Iterator[Cells]:
    arrow, parquet = import_extra("pyarrow", "hf"), import_extra("pyarrow.parquet", "hf")
    number = 0
    try:
        with path.open("rb") as raw:
            file = parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
            for batch in file.iter_batches(batch_size=64, use_threads=False):
                for values in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                    number += 1
                    yield f"{path}, row {number}", zip(batch.schema.names, values, strict=True)
    except arrow.ArrowException as error:
        raise DataError(f"{path} is not a whole Parquet file: {error}") from None


_READERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), lambda path, forms: read_json(path)),
    **dict.fromkeys((".csv", ".tsv"), _read_table),
    **dict.fromkeys((".txt", ".md"), _read_text),
    ".parquet": _read_parquet,
}
