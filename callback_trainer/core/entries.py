"""Entries of `callbacks` lists: `(event, fn)` pairs, callback objects and their classes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from .callback import Callback, make_callback, method_callbacks
from .errors import CallbackError
from .names import canonical, method_of_event

FORMS = "Use (event, fn), or an object with methods such as pre_step_callback(self, owner, batch)."


@dataclass(eq=False)
class Registration:
    """One entry, as one owner holds it."""

    entry: Any
    given: Any  # the callback object, made from the entry if that is a class; None for a pair
    adapted: Any  # the object whose methods fire: `given`, unless the owner adapts it
    priority: float | None = None
    listed_by: type | None = None

    @functools.cached_property
    def callbacks(self) -> list[Callback]:
        origin = f"{self.listed_by.__name__}.callbacks" if self.listed_by else "instance"
        if self.given is None:
            return [make_callback(self.entry[0], self.entry[1], origin, self.priority)]
        return method_callbacks(self.adapted, origin, self.priority)

    def holds(self, entry: Any) -> bool:
        is_given = entry is not None and entry is self.given
        return is_given or _identity(entry) == _identity(self.entry)

    def __reduce__(self) -> tuple[Any, ...]:
        # What a class lists belongs to the class: refer to it, so that lambdas pickle too.
        if self.listed_by and not isinstance(self.entry, type):
            for index, entry in enumerate(own_entries(self.listed_by)):
                if entry is self.entry:
                    adapter = None if self.adapted is self.given else self.adapted
                    return _listed, (self.listed_by, index, adapter)
        return Registration, (self.entry, self.given, self.adapted, self.priority, self.listed_by)


def _listed(cls: type, index: int, adapter: Any) -> Registration:
    entry = own_entries(cls)[index]
    given = None if _is_pair(entry) else entry
    return Registration(entry, given, given if adapter is None else adapter, None, cls)


def register(
    cls: Any, entry: Any, priority: float | None = None, listed_by: type | None = None
) -> Registration:
    if _is_pair(entry):
        return Registration(entry, None, None, priority, listed_by)
    if entry is None or isinstance(entry, tuple | list | str) or inspect.isroutine(entry):
        raise CallbackError(f"{entry!r} is no callback entry for {cls.__name__}. {FORMS}")
    given = _instantiate(entry) if isinstance(entry, type) else entry
    return Registration(entry, given, cls._adapt_callback(given), priority, listed_by)


def _instantiate(cls: type) -> Any:
    try:
        inspect.signature(cls).bind()
    except TypeError as error:
        raise CallbackError(
            f"The callback class {cls.__name__} needs arguments ({error}). List an instance."
        ) from None
    return cls()


def inherited_registrations(cls: type) -> Iterator[Registration]:
    earlier: set[Hashable] = set()
    for base in reversed(cls.__mro__):
        new = [entry for entry in own_entries(base) if _identity(entry) not in earlier]
        yield from (register(cls, entry, listed_by=base) for entry in new)
        earlier.update(map(_identity, new))


def lists_event(cls: type, event: str) -> bool:
    """Whether an entry of the class or of a base has a callback on `event`."""
    return any(
        canonical(entry[0]) == event if _is_pair(entry) else hasattr(entry, method_of_event(event))
        for base in cls.__mro__
        for entry in own_entries(base)
    )


def own_entries(cls: Any) -> list[Any]:
    """The list that this class itself defines. A plain mixin class may have one too."""
    entries = cls.callbacks if "callbacks" in vars(cls) else []
    if not isinstance(entries, list | tuple):
        raise CallbackError(f"{cls.__name__}.callbacks must be a list, not {entries!r}.")
    return list(entries)


def _identity(entry: Any) -> Hashable:
    """What two mentions of one entry have in common."""
    if not _is_pair(entry):
        return id(entry)
    # Bound methods are made anew at each access, so they compare by value.
    return canonical(entry[0]), entry[1] if inspect.isroutine(entry[1]) else id(entry[1])


def _is_pair(entry: Any) -> bool:
    return isinstance(entry, tuple | list) and len(entry) == 2 and isinstance(entry[0], str)
