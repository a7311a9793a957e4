"""Rows of examples: which columns they need, however the file spells them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .cells import MAX_ROW_CHARACTERS, DataError, as_json, as_text, column_name, is_blank, too_long
from .chat.turns import as_turns

Forms = Sequence[tuple[str, ...]]
Cells = tuple[str, Iterable[tuple[Any, Any]]]
"""Where a row is, and its columns with their values, before any check."""

_ALPACA, _SHAREGPT, _TOKENS = ("instruction", "output"), ("conversations",), ("input_ids",)
_MAIN_FORMS = (("text",), ("prompt", "completion"), ("messages",))
FORMS: Forms = (*_MAIN_FORMS, _ALPACA, _SHAREGPT, _TOKENS)
_TEXT_OR_TURNS = ("prompt", "completion", "chosen", "rejected")


class Row(dict[str, Any]):
    """One example's columns. `where` is its file and line."""

    where = "a row"


def where_is(row: Mapping[str, Any]) -> str:
    return getattr(row, "where", "a row that a callback made")


def forms_among(columns: Iterable[str], forms: Forms) -> list[tuple[str, ...]]:
    present = set(columns)
    return [form for form in forms if present.issuperset(form)]


def describe_forms(forms: Forms) -> str:
    return ", or ".join(" and ".join(f"`{column}`" for column in form) for form in forms)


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
    form = _choose_form(row, forms)
    for column in known.difference(form, _ALPACA, _SHAREGPT):
        row.pop(column, None)
    for column in form:
        row[column] = _checked(row[column], column, where)
    if sum(_characters(row[column]) for column in form) > MAX_ROW_CHARACTERS:
        raise too_long(where)
    # A class that lists only one of these forms reads its columns itself.
    if form in (_ALPACA, _SHAREGPT) and set(_MAIN_FORMS) <= set(map(tuple, forms)):
        row.update(_from_alpaca(row) if form == _ALPACA else _from_sharegpt(row))
    return row


def _choose_form(row: Row, forms: Forms) -> tuple[str, ...]:
    possible = forms_among(row, forms)
    if not possible:
        raise DataError(
            f"{row.where}: a row needs {describe_forms(forms)}; this has {', '.join(row)}."
        )
    filled = [form for form in possible if not is_blank(row[form[-1]])]
    # Data sets often keep the columns from which their `text` or `messages` were made.
    filled = [form for form in filled if form not in (_ALPACA, _SHAREGPT, _TOKENS)] or filled
    filled = [form for form in filled if not any(set(form) < set(other) for other in filled)]
    if len(filled) > 1:
        raise DataError(
            f"{row.where}: it is unclear whether to train on {describe_forms(filled)}. Keep one."
        )
    return (filled or possible)[0]


def _checked(value: Any, column: str, where: str) -> Any:
    if column == "messages":
        return as_turns(value, where)
    if column in _TEXT_OR_TURNS and isinstance(value, list):
        return as_turns(value, where)
    if column == "input_ids":
        return as_integers(value, column, where)
    is_ours = column in (*_TEXT_OR_TURNS, *_ALPACA, "text")
    if isinstance(value, list | dict) and not is_ours:
        return value
    return as_text(value, column, where)


def as_integers(value: Any, column: str, where: str) -> list[int]:
    expectation = f"{where}: `{column}` must be a list of whole numbers"
    value = value.tolist() if hasattr(value, "tolist") else value
    numbers = [] if is_blank(value) else as_json(value, expectation)
    if not isinstance(numbers, list) or not all(isinstance(item, int) for item in numbers):
        raise DataError(f"{expectation}, not {numbers!r:.60}.")
    return numbers


def _characters(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    return sum(len(str(item.get("content"))) for item in value if isinstance(item, dict))


def _from_alpaca(row: Row) -> dict[str, Any]:
    extra = as_text(row.get("input"), "input", row.where)
    question = row["instruction"] if is_blank(extra) else f"{row['instruction']}\n\n{extra}"
    history = row.get("history")
    expectation = f"{row.where}: `history` must be a list of [question, answer] pairs"
    history = [] if is_blank(history) else as_json(history, expectation)
    if not isinstance(history, list) or any(type(p) is not list or len(p) != 2 for p in history):
        raise DataError(f"{expectation}.")
    turns = [
        {"role": role, "content": content}
        for pair in [*history, (question, row["output"])]
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
    return {"messages": _with_system(row, turns) if not is_blank(row["output"]) else []}


def _from_sharegpt(row: Row) -> dict[str, Any]:
    return {"messages": _with_system(row, row["conversations"])}


def _with_system(row: Row, given: Any) -> list[dict[str, Any]]:
    turns, system = as_turns(given, row.where), as_text(row.get("system"), "system", row.where)
    if is_blank(system) or not turns or turns[0]["role"] == "system":
        return turns
    return [{"role": "system", "content": system}, *turns]
