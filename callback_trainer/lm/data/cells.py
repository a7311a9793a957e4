"""The values in a row of examples, and the error for one that cannot be used."""

import functools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ...config.errors import ConfigError

MAX_ROW_CHARACTERS = 1_000_000
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


class DataError(ConfigError):
    """A file of examples, or a row in it, cannot be used."""


class SpeltNumber(float):
    """A number that keeps its spelling: as a completion, 1.50 is not 1.5."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


def too_long(where: str) -> DataError:
    return DataError(f"{where}: the row has over {MAX_ROW_CHARACTERS:,} characters. Split it up.")


@functools.lru_cache(maxsize=64)
def column_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip("\ufeff\u200b").strip().lower())


def is_missing(value: Any) -> bool:
    """Whether it is null, which data frames spell as NaN, NA or NaT."""
    if isinstance(value, float | np.floating):
        return bool(value != value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, list | tuple | np.ndarray):
        return all(map(is_missing, value))
    return is_missing(value)


def as_plain(value: Any) -> Any:
    """Arrays, tensors and tuples as the lists and numbers that JSON would give."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value


def as_text(value: Any, column: str, where: str) -> str:
    if type(value) is not str:
        if isinstance(value, list | dict | bool | bytes):
            raise DataError(
                f"{where}: `{column}` must be text, not {value!r:.60}. Chat turns go in `messages`."
            )
        value = "" if is_missing(value) else str(getattr(value, "spelling", value))
    if not value.isascii() and _HALF_CHARACTER.search(value):
        raise DataError(f"{where}: `{column}` holds half of a Unicode character. Remove it.")
    return str(value)


def as_json(value: Any, expectation: str) -> Any:
    """A list or an object, which a CSV file or an API has as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else as_plain(value)
    except (ValueError, RecursionError):
        raise DataError(f"{expectation}, written as JSON, not {value!r:.60}.") from None


def as_integers(value: Any, column: str, where: str) -> list[int]:
    expectation = f"{where}: `{column}` must be a list of whole numbers"
    numbers = [] if is_blank(value) else as_json(value, expectation)
    if not isinstance(numbers, list) or not all(isinstance(item, int) for item in numbers):
        raise DataError(f"{expectation}, not {numbers!r:.60}.")
    return numbers


def texts_in(value: Any) -> Iterator[str]:
    """What a cell says. Of a turn, that is its content and not its role."""
    if isinstance(value, Mapping):
        said = [value[key] for key in ("content", "value", "tool_calls") if key in value]
        yield from texts_in(said or [value[key] for key in sorted(value, key=str)])
    elif isinstance(value, list | tuple | np.ndarray):
        for item in value:
            yield from texts_in(item)
    elif not is_missing(value):
        yield str(getattr(value, "spelling", value))
