"""Columns beside a row's form. Those that would change what the row means are refused."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from .cells import DataError, is_blank, texts_in

QUESTIONS = ("instruction", "question", "query", "problem", "input")
"""Other names for a prompt, in order of preference."""
DETAILS = ("input", "context")
"""What belongs behind a question, in the same turn."""
SYSTEM = ("system", "system_prompt", "system_message")
MEDIA = re.compile(r"(image|img|video|audio)s?(_(url|path|file|bytes|\d+))?s?|pixel_values")

_AS_PROMPT = "Put it into `prompt` or `messages`"
_TEXTS = {
    **dict.fromkeys((*QUESTIONS, *DETAILS, "history", "documents", "prompt"), _AS_PROMPT),
    **dict.fromkeys(
        SYSTEM, "Make it the one system message of `messages`, or of turns in `prompt`"
    ),
    "completion": "Make it the last turn of `messages`, or give a `prompt`",
    "tools": "Give the row as `messages`, for the chat template to write its tools",
    "functions": "Name it `tools`",
}
_LABELS = ("label", "labels")
_IDENTIFIER = re.compile(r"(.*_)?(id|uid|uuid|idx|index|hash)")


def matters(column: str) -> bool:
    return column in _TEXTS or column in _LABELS or bool(MEDIA.fullmatch(column))


def is_for_the_model(column: str) -> bool:
    """Whether it can only be meant for the model to see, and not for a reward function."""
    return column in (*SYSTEM, "history", "tools") or bool(MEDIA.fullmatch(column))


def refuse_lost_columns(others: Mapping[str, Any], learnt: Mapping[str, Any], where: str) -> None:
    """`learnt` holds the columns that become tokens, and `others` the rest of the row."""
    for column, value in others.items():
        if not matters(column) or is_blank(value):
            continue
        if column in _LABELS:
            problem = (
                f"the row would be learnt whatever its `{column}` says. Filter by it and drop it"
            )
        elif column not in _TEXTS:
            problem = f"the row would be learnt without its `{column}`. Remove such rows"
        elif "input_ids" in learnt or _is_repeated(value, learnt):
            continue  # data sets often keep the columns from which theirs were made
        else:
            problem = f"the model would not see `{column}`. {_TEXTS[column]}"
        raise DataError(f"{where}: {problem}, {_or_ignore([column])}")


def refuse_text_beside_empty_prompt(others: Mapping[str, Any], where: str) -> None:
    """The question may stand in any of them."""
    columns = [
        column
        for column, value in others.items()
        if not _IDENTIFIER.fullmatch(column) and _has_words(value)
    ]
    if columns:
        raise DataError(
            f"{where}: the prompt is empty, but there is text in `{'`, `'.join(columns)}`. Put the "
            f"question into `prompt`, {_or_ignore(columns)}"
        )


def _has_words(value: Any) -> bool:
    is_text = isinstance(value, str | list | dict)
    return is_text and any(letter.isalpha() for text in texts_in(value) for letter in text)


def _is_repeated(value: Any, learnt: Mapping[str, Any]) -> bool:
    said = "".join("".join(texts_in(list(learnt.values()))).split())
    return all("".join(text.split()) in said for text in texts_in(value))


def _or_ignore(columns: Collection[str]) -> str:
    return f"or set `ignore_columns: [{', '.join(columns)}]`."
