"""Errors that a user can fix, and how users' text appears in messages."""

import difflib
import re
from collections.abc import Iterable, Sequence

_LONGEST_NAME = 100
_LONGEST_LINE = 1_600
_LONGEST_MESSAGE = 4_000
_MOST_CHOICES = 60
# What a terminal would obey, what would reorder or break a line, and what UTF-8 cannot encode.
_CONTROLS = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class UserError(ValueError):
    """A mistake whose message names cause and remedy. The command line shows no traceback."""

    def __str__(self) -> str:
        # Messages quote what the user gave, which can be of any length and hold anything.
        lines = [shortened(line, _LONGEST_LINE) for line in super().__str__().split("\n")]
        return shortened(printable("\n".join(lines)), _LONGEST_MESSAGE)


class CallbackError(UserError):
    """A callback, or the way it was registered, breaks the contract."""


def printable(text: str) -> str:
    """The text with its control characters spelt out, apart from tabs and line breaks."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(value: object) -> str:
    """A name or a value as printable text that stays on its line."""
    return printable(str(value)).replace("\n", "\\n")


def shortened(text: str, limit: int = _LONGEST_NAME) -> str:
    """Without its middle if it is too long: a message starts with a cause and ends in a remedy."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 3]} [...] {text[-2 * limit // 3 :]}"


def first_few(items: Sequence[str], separator: str = ", ") -> str:
    more = f" and {len(items) - 3} more" if len(items) > 3 else ""
    return separator.join(items[:3]) + more


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the closest of the valid names."""
    choices = sorted({shortened(choice) for choice in valid})
    if not choices:
        return "There is none to choose from."
    word = shortened(name).lower()
    likeness = {c: difflib.SequenceMatcher(None, word, c.lower()).ratio() for c in choices}
    closest = max(choices, key=likeness.__getitem__)
    if len(choices) == 1 or likeness[closest] >= 0.7:
        return f"Did you mean {closest!r}?"
    listed = ", ".join(map(one_line, choices[:_MOST_CHOICES]))
    if len(choices) > _MOST_CHOICES:
        listed += f" and {len(choices) - _MOST_CHOICES} more"
    return f"The closest is {closest!r}. Choose from: {listed}."


def add_note(error: BaseException, note: str) -> None:
    """`BaseException.add_note`, which Python 3.10 lacks."""
    vars(error).setdefault("__notes__", []).append(note)
