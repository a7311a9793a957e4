"""Adding and removing callbacks: on one instance, through its `callbacks`, and globally."""

from __future__ import annotations

import difflib
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from .binding import check_form
from .callback import Callback, make_callback
from .entries import Registration, register
from .errors import CallbackError, suggest
from .names import KINDS
from .plan import Links, Plan, global_callbacks, links_with, links_without, live_plans, lock
from .stage import stages_of
from .wrapper import declared_events, declared_names


class Handle(ABC):
    """Takes a callback away again, through `remove()` or at the end of a `with` block."""

    @abstractmethod
    def remove(self) -> None:
        """Remove the callback. A second call does nothing."""

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def change_plan(owner: Any, change: Callable[[Plan], Plan]) -> None:
    with lock:
        # Past __setattr__, which frozen dataclasses and nn.Module have their own ideas about.
        object.__setattr__(owner, "_callback_plan", change(owner._callback_plan))


class InstanceHandle(Handle):
    """The handle of an entry of one instance, which it does not keep alive."""

    def __init__(self, owner: Any, registration: Registration) -> None:
        self._owner = weakref.ref(owner) if owner is not None else lambda: None
        self._registration = registration

    def remove(self) -> None:
        if (owner := self._owner()) is not None:
            change_plan(owner, lambda plan: plan.removing(self._registration))

    def __reduce__(self) -> tuple[Any, ...]:
        return InstanceHandle, (self._owner(), self._registration)


def add_entry(owner: Any, entry: Any, priority: float | None = None) -> Handle:
    registration = register(type(owner), entry, priority)
    change_plan(owner, lambda plan: plan.adding(registration))
    return InstanceHandle(owner, registration)


class GlobalHandle(Handle):
    """The handle of a callback on every instance of a class."""

    def __init__(self, callback: Callback, on: type) -> None:
        self._item = (callback, on)
        # All new links come first, so that a plan which refuses the callback leaves none changed.
        links = {plan: links_with(plan.links, plan.stages, [callback]) for plan in self._plans()}
        global_callbacks.append(self._item)
        _put_in_force(links)

    def remove(self) -> None:
        with lock:
            global_callbacks[:] = [item for item in global_callbacks if item is not self._item]
            _put_in_force({p: links_without(p.links, self._item[:1]) for p in self._plans()})

    def _plans(self) -> list[Plan]:
        return [plan for plan in live_plans if issubclass(plan.cls, self._item[1])]


def _put_in_force(links: dict[Plan, Links]) -> None:
    for plan, new in links.items():
        plan.links = new
        plan.compile()


def add_global(event: str, function: Any, on: type, priority: float | None) -> Handle:
    callback = make_callback(event, function, "global", priority)
    known = [f"{kind}-{name}" for kind in KINDS for name in declared_names]
    advice = suggest(callback.event, known)
    if callback.kind not in KINDS or "-" not in callback.event:
        raise CallbackError(
            f"An event starts with pre-, around- or post-, unlike {event!r}. {advice}"
        )
    check_form(callback, on.__name__)
    # Its class may be defined later, so an unknown event is only refused when it is a near miss.
    name = callback.event.partition("-")[2]
    if name not in declared_names and difflib.get_close_matches(name, declared_names, cutoff=0.75):
        raise CallbackError(
            f"No class has the event {event!r}. {advice} If it is spelt as you meant, add the "
            "callback after its class is defined."
        )
    with lock:
        # Have a class with stages refuse the callback now, and not at its next instance.
        if hasattr(on, "add_callback") and len(declared_events(on)) > 1:
            links_with({}, stages_of(on), [callback])
        return GlobalHandle(callback, on)


def _refuse_edit(*args: Any, **kwargs: Any) -> NoReturn:
    raise CallbackError(
        "An instance's callbacks change only through add_callback(), callbacks.append() and "
        "callbacks.remove(). To change the order, use a priority."
    )


class InstanceCallbacks(Sequence[Any]):
    """`obj.callbacks`: the entries in force, inherited ones first."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def append(self, entry: Any) -> None:
        add_entry(self._owner, entry)

    def remove(self, entry: Any) -> None:
        for registration in self._owner._callback_plan.registrations:
            if registration.holds(entry):
                return InstanceHandle(self._owner, registration).remove()
        raise CallbackError(f"{entry!r} is not among this instance's callbacks: {self!r}.")

    def __getitem__(self, index: Any) -> Any:
        return [r.entry for r in self._owner._callback_plan.registrations][index]

    def __iter__(self) -> Iterator[Any]:
        return (r.entry for r in self._owner._callback_plan.registrations)

    def __len__(self) -> int:
        return len(self._owner._callback_plan.registrations)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self[:] == list(other)

    def __repr__(self) -> str:
        return repr(self[:])

    extend = insert = pop = clear = sort = reverse = _refuse_edit
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse_edit


class CallbacksAttribute:
    """`callbacks`: a plain list on the class, and a live view on an instance."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = entries

    def __get__(self, owner: Any, cls: type | None = None) -> Any:
        return self._entries if owner is None else InstanceCallbacks(owner)

    def __set__(self, owner: Any, value: Any) -> None:
        _refuse_edit()

    def __delete__(self, owner: Any) -> None:
        _refuse_edit()
