"""The values in a row of examples, and the error for one that cannot be used."""

import json
import re
from typing import Any

from ...config.errors import ConfigError

MAX_ROW_CHARACTERS = 1_000_000


class DataError(ConfigError):
    """A file of examples, or a row in it, cannot be used."""


class SpeltNumber(float):
    """A number that keeps its spelling: as a completion, 1.50 is not 1.5."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


def too_long(where: str) -> DataError:
    return DataError(f"{where}: the row has over {MAX_ROW_CHARACTERS:,} characters. Split it up.")


def column_name(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip("\ufeff\u200b").strip().lower())


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, list) and not value)


def as_text(value: Any, column: str, where: str) -> str:
    if isinstance(value, list | dict | bool | bytes):
        raise DataError(
            f"{where}: `{column}` must be text, not {value!r:.60}. Chat turns go in `messages`."
        )
    text = "" if value is None else str(getattr(value, "spelling", value))
    if re.search("[\ud800-\udfff]", text):
        raise DataError(f"{where}: `{column}` holds half of a Unicode character. Remove it.")
    return text


def as_json(value: Any, expectation: str) -> Any:
    """A list or an object, which a CSV file or an API has as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise DataError(f"{expectation}, written as JSON, not {value!r:.60}.") from None
