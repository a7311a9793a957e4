"""Files of examples, as a stream of checked rows."""

import csv
import itertools
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from ..cells import MAX_ROW_CHARACTERS, DataError, column_name, too_long
from ..chat.turns import turns_in_cell
from ..formats import FORMS, TEXT_OR_TURNS, Cells, Forms, Row, describe_forms, forms_among, make_row
from .arrow_rows import read_parquet
from .json_rows import read_json
from .lines import read_lines

_HEADER_WITHIN = 20
_NO_DELIMITER = "\udc80"  # never in a line that was read


def is_readable(path: Path) -> bool:
    return _suffix(path) in _READERS


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(path: Path, forms: Forms = FORMS, ignored: Collection[str] = ()) -> Iterator[Row]:
    suffix = _suffix(path)
    if suffix not in _READERS and path.exists():
        raise DataError(f"{path} is of no known kind. Its name must end in {', '.join(_READERS)}.")
    if suffix not in _READERS:
        raise DataError(
            f"There is no {path}. For a data set on the Hub, write {{dataset: NAME, split: train}}."
        )
    try:
        rows = checked_rows(_READERS[suffix](path, forms), forms, ignored, path.parent)
        if (first := next(rows, None)) is None:  # as an export that failed leaves it
            raise DataError(f"{path} has no rows. Fill it, or leave it out.")
        yield first
        yield from rows
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"Cannot read {path}: {cause}.") from None


def checked_rows(
    rows: Iterable[Cells], forms: Forms, ignored: Collection[str], folder: Path = Path()
) -> Iterator[Row]:
    for where, cells in rows:
        if (row := make_row(cells, where, forms, ignored, folder)) is not None:
            yield row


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
        row = zip(header, cells, strict=False)
        yield where, [(k, turns_in_cell(v, where) if k in TEXT_OR_TURNS else v) for k, v in row]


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


_READERS: dict[str, Callable[[Path, Forms], Iterator[Cells]]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), lambda path, forms: read_json(path)),
    **dict.fromkeys((".csv", ".tsv"), _read_table),
    **dict.fromkeys((".txt", ".md"), _read_text),
    ".parquet": lambda path, forms: read_parquet(path),
}
