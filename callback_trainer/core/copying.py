"""Keeping an instance's callbacks when it is pickled or copied.

A class may choose its own state, as attrs classes and slotted dataclasses do, and would leave the
callbacks out. So they travel beside the state, and the class gets back just what it gave.
"""

import copy
from typing import Any


class _Reduced:
    """An object that pickle and copy rebuild from the given result of `__reduce__`."""

    def __init__(self, *reduced: Any) -> None:
        self._reduced = reduced

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def with_callbacks(owner: Any, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """Add the owner's callbacks to what `object.__reduce_ex__` gave."""
    create, arguments, state, *items = reduced
    # In the state and not among the arguments, since a callback may refer back to its owner.
    return create, arguments, _Reduced(_attach, (owner, owner._callback_plan, state)), *items


def _attach(owner: Any, plan: Any, state: Any) -> Any:
    object.__setattr__(owner, "_callback_plan", plan)
    return state


def shallow_copy(owner: Any) -> Any:
    """What `copy.copy` makes of an object that has no `__copy__`, with the same callbacks."""
    reduced = object.__reduce_ex__(owner, 4)
    if isinstance(reduced, str):  # the name of a global, which is never copied
        return owner
    copied = copy.copy(_Reduced(*reduced))
    if not is_rebuilt_by_its_class(owner):
        _attach(copied, owner._callback_plan, None)
    return copied


def is_rebuilt_by_its_class(owner: object) -> bool:
    """A class with its own `__reduce__` may call its constructor, which adds callbacks anew."""
    return type(owner).__reduce__ is not object.__reduce__
