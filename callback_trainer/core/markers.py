"""What a callback uses to say more than its return value can."""

import enum
from collections.abc import Callable
from typing import Any, Final, TypeVar

from .errors import CallbackError

F = TypeVar("F", bound=Callable[..., Any])


class Skip(Exception):
    """Raise in a pre- or around-callback to end that call with `result`."""

    def __init__(self, result: Any = None) -> None:
        super().__init__()
        self.result = result


class SkipBody(Skip):
    """The `Skip` of an inner guard (see `Guard`), which runs where the method's body does."""


def stray_skip(where: object) -> CallbackError:
    return CallbackError(f"Skip was raised in {where}. Only a pre- or around-callback can skip.")


class _Marker(enum.Enum):
    """An enum, so that `SET_NONE` stays itself when it is pickled."""

    SET_NONE = enum.auto()


SET_NONE: Final = _Marker.SET_NONE
"""Return this to set a value to `None`, since returning `None` changes nothing."""


def priority(value: float) -> Callable[[F], F]:
    """Move a callback in the firing order: lower fires first, and the default is 0."""

    def mark(function: F) -> F:
        vars(function)["__callback_priority__"] = value
        return function

    check_priority(value)
    return mark


def only_watches(function: F) -> F:
    """Promise that a callback never raises `Skip`, calls the model or touches gradients.

    It may still read its arguments and record numbers. A trainer then keeps the shortcuts that
    it would give up for a callback that might do any of these. Nothing checks the promise.
    """
    vars(function)["__callback_only_watches__"] = True
    return function


def check_priority(value: object) -> None:
    if not isinstance(value, int | float) or value != value:
        raise CallbackError(f"A priority is a number, as in @priority(-1), not {value!r}.")
