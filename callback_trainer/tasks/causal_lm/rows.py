"""Rows of examples: which columns they need, however the file spells them."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...config.errors import ConfigError
from ...core.errors import suggest

Forms = Sequence[tuple[str, ...]]
FORMS: Forms = (("text",), ("prompt", "completion"), ("messages",))
MAX_ROW_CHARACTERS = 1_000_000
_ROLES = ("system", "developer", "user", "assistant", "tool")


class DataError(ConfigError):
    """A file of examples, or a row in it, cannot be used."""


class Row(dict[str, Any]):
    """One example's columns. `where` is its file and line."""

    where = "a row"


def where_is(row: Mapping[str, Any]) -> str:
    return getattr(row, "where", "a row that a callback made")


def too_long(where: str) -> DataError:
    return DataError(f"{where}: the row has over {MAX_ROW_CHARACTERS:,} characters. Split it up.")


def column_name(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip("\ufeff\u200b").strip().lower())


def forms_among(columns: Iterable[str], forms: Forms) -> list[tuple[str, ...]]:
    present = set(columns)
    return [form for form in forms if present.issuperset(form)]


def describe_forms(forms: Forms) -> str:
    return ", or ".join(" and ".join(f"`{column}`" for column in form) for form in forms)


def is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def make_row(cells: Iterable[tuple[Any, Any]], where: str, forms: Forms) -> Row | None:
    """A checked row, or `None` for a wholly empty one."""
    row, known = Row(), {column for form in forms for column in form}
    row.where = where
    for name, value in ((column_name(name), value) for name, value in cells):
        if name in row and name in known:
            raise DataError(f"{where}: there are two columns named `{name}`. Keep one.")
        row[name] = value
    if all(map(is_blank, row.values())):
        return None
    possible = forms_among(row, forms)
    if not possible:
        raise DataError(f"{where}: a row needs {describe_forms(forms)}; this has {', '.join(row)}.")
    filled = [form for form in possible if not is_blank(row[form[-1]])]
    if len(filled) > 1:
        raise DataError(
            f"{where}: it is unclear whether to train on {describe_forms(filled)}. Keep one."
        )
    form = (filled or possible)[0]
    for column in known.difference(form):
        row.pop(column, None)
    for column in form:
        row[column] = (
            _messages(row[column], where)
            if column == "messages"
            else _text(row[column], column, where)
        )
    texts = (
        [turn["content"] for turn in row["messages"]] if "messages" in form else map(row.get, form)
    )
    if sum(map(len, texts)) > MAX_ROW_CHARACTERS:  # type: ignore[arg-type]
        raise too_long(where)
    return row


def _text(value: Any, column: str, where: str) -> str:
    if isinstance(value, list | dict | bool | bytes):
        raise DataError(
            f"{where}: `{column}` must be text, not {value!r:.60}. Chat turns go in `messages`."
        )
    text = "" if value is None else str(value)
    if re.search("[\ud800-\udfff]", text):
        raise DataError(f"{where}: `{column}` holds half of a Unicode character. Remove it.")
    return text


def _messages(value: Any, where: str) -> list[dict[str, Any]]:
    shape = '`messages` must be a list such as [{"role": "user", "content": "Hi"}, ...]'
    if is_blank(value):
        return []
    try:
        turns = json.loads(value) if isinstance(value, str) else value  # a cell of a CSV file
    except (ValueError, RecursionError):
        raise DataError(f"{where}: {shape}, written as JSON.") from None
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise DataError(f"{where}: {shape}.")
    checked = []
    for number, given in enumerate(turns, 1):
        turn = {column_name(key): item for key, item in given.items() if item is not None}
        if "role" not in turn or not ("content" in turn or "tool_calls" in turn):
            raise DataError(f"{where}: message {number} lacks its role or content. {shape}.")
        role = column_name(turn["role"])
        if role not in _ROLES:
            raise DataError(
                f"{where}: message {number} has the role {role!r}. {suggest(role, _ROLES)}"
            )
        checked.append(
            turn | {"role": role, "content": _text(turn.get("content"), "content", where)}
        )
    return checked
