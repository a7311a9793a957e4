"""Following IPython's `%autoreload`, which edits classes and functions in place.

It writes an edited method into the function that it finds on the class, which is our wrapper, and
it knows nothing of compiled plans. So before a cell runs, both are made again if code has changed.
"""

import functools
import gc
import inspect
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .codegen import GENERATED_FILE
from .entries import Registration, inherited_registrations
from .errors import CallbackError
from .handles import change_plan
from .moving import moved_to
from .plan import Plan, global_callbacks, live_plans, new_plan
from .wrapper import wrapping_of

_watchers: dict[Any, "_Watcher"] = {}


def follow_autoreload(mixin: type) -> None:
    """Start to watch the subclasses of `mixin`, if this is an IPython session."""
    shell = (
        sys.modules["IPython"].get_ipython() if "IPython.core.getipython" in sys.modules else None
    )
    if shell is not None and shell not in _watchers:
        _watchers[shell] = _Watcher(shell.events, mixin)


class _Watcher:
    """The handlers of one shell's events, and the code that they saw last."""

    def __init__(self, events: Any, mixin: type) -> None:
        self._events, self._mixin = events, mixin
        self._seen: dict[Any, Any] = {}
        events.register("pre_execute", self._queue_last)
        events.register("pre_run_cell", self._catch_up)

    def _queue_last(self) -> None:
        """The reload happens on `pre_run_cell` too, and may have been switched on after us."""
        self._events.unregister("pre_run_cell", self._catch_up)
        self._events.register("pre_run_cell", self._catch_up)

    def _catch_up(self, cell: Any) -> None:
        if "IPython.extensions.autoreload" in sys.modules and self._code() != self._seen:
            _repair_wrappers(set(_subclasses(self._mixin)))
            _renew_plans(self._mixin)
            self._seen = self._code()  # not reached after a mistake, which every cell then shows

    def _code(self) -> dict[Any, Any]:
        """All that plans are compiled from, in a form that differs after an edit."""
        registrations = [r for plan in live_plans for r in plan.registrations]
        callbacks = [c for r in registrations for c in r.callbacks]
        callbacks += [callback for callback, _ in global_callbacks]
        classes = {*_subclasses(self._mixin), *(type(r.adapted) for r in registrations)}
        members = {id(c.source): c.source for c in callbacks}
        for base in {base for cls in classes for base in cls.__mro__}:
            members |= {id(member): member for member in vars(base).values()}
        codes = {key: inspect.isfunction(m) and m.__code__ for key, m in members.items()}
        return {key: (id(code), code) for key, code in codes.items()}  # wrappers' codes are equal


def _subclasses(cls: Any) -> Iterator[type]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _repair_wrappers(classes: set[type]) -> None:
    # Subclasses first, because they are compared with their bases as IPython has left them.
    for cls in sorted(classes, key=lambda cls: -len(cls.__mro__)):
        for name, function in list(vars(cls).items()):
            if not _is_overwritten(function):
                continue
            wrapping = wrapping_of(function)
            inherited = [
                getattr(vars(base).get(name), "__code__", None) for base in cls.__mro__[1:]
            ]
            if any(code is function.__code__ for code in inherited) or (
                wrapping and wrapping.relays
            ):
                delattr(cls, name)  # the edited class has no such method of its own
            else:
                setattr(cls, name, _as_edited(function, cls))


def _is_overwritten(function: Any) -> bool:
    """IPython replaces a function's code and attributes, but cannot replace its globals."""
    if not inspect.isfunction(function) or "_cb_key" not in function.__globals__:
        return False
    wrapping = wrapping_of(function)
    return wrapping is None or wrapping.key != function.__globals__["_cb_key"]


def _as_edited(overwritten: Any, cls: type) -> Any:
    """The method that IPython wrote into a wrapper, as a function of its own again."""
    if wrapping_of(overwritten):
        return moved_to(cls, overwritten)
    is_decorated = not overwritten.__code__.co_filename.startswith(GENERATED_FILE)
    before = overwritten.__globals__["_cb_body"]
    return moved_to(cls, overwritten, before.__globals__ if is_decorated else _module_of(cls))


def _module_of(cls: type) -> dict[str, Any]:
    return vars(sys.modules[cls.__module__])


def _renew_plans(mixin: type) -> None:
    for callback, _ in global_callbacks:
        vars(callback).pop("parameters", None)
    mistakes = []
    for owner in [each for each in gc.get_objects() if mixin in type(each).__mro__]:
        try:
            if hasattr(owner, "_callback_plan"):  # else its class refused to build it
                change_plan(owner, functools.partial(_renewed, type(owner)))
        except CallbackError as mistake:
            mistakes.append(mistake)
    if mistakes:
        raise mistakes[0]


def _renewed(cls: type, plan: Plan) -> Plan:
    registrations = list(plan.registrations)
    for registration in registrations:
        vars(registration).pop("callbacks", None)
    # If the whole module was run again, IPython has moved the instance to the new class.
    if cls is not plan.cls:
        added = [r for r in registrations if not r.listed_by]
        registrations = [*_listed_now(cls, [r for r in registrations if r.listed_by]), *added]
    return replace(new_plan(cls, registrations), probes=plan.probes)


def _listed_now(cls: type, before: list[Registration]) -> Iterator[Registration]:
    """The entries of the edited lists. Callback objects that were there keep their state."""
    objects = [r for r in before if r.given is not None]
    for new in inherited_registrations(cls):
        name = type(new.given).__qualname__
        old = next((r for r in objects if type(r.given).__qualname__ == name), None)
        if old is None:
            yield new
        else:
            objects.remove(old)
            entry = new.entry if isinstance(new.entry, type) else old.entry
            yield replace(old, entry=entry, listed_by=new.listed_by)
