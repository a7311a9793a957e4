"""Errors that a user can fix, and the suggestions that go in their messages."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake whose message names cause and remedy. The command line shows no traceback."""


class CallbackError(UserError):
    """A callback, or the way it was registered, breaks the contract."""


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the closest of the valid names."""
    choices = sorted(set(valid))
    if not choices:
        return "There is none to choose from."

    def likeness(choice: str) -> float:
        return difflib.SequenceMatcher(None, name.lower(), choice.lower()).ratio()

    closest = max(choices, key=likeness)
    if len(choices) == 1 or likeness(closest) >= 0.7:
        return f"Did you mean {closest!r}?"
    return f"The closest is {closest!r}. Choose from: {', '.join(choices)}."


def add_note(error: BaseException, note: str) -> None:
    """`BaseException.add_note`, which Python 3.10 lacks."""
    vars(error).setdefault("__notes__", []).append(note)
