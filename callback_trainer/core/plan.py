"""An instance's callbacks, in firing order and compiled."""

from __future__ import annotations

import bisect
import functools
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from .binding import Binding, bind, check_callback, check_fit
from .callback import Callback, method_callbacks
from .chains import Link, generate_stage, make_link
from .entries import FORMS, Registration
from .errors import CallbackError
from .forms import Form
from .mistakes import refuse_misspelt_methods
from .stage import Stage, stages_of
from .wrapper import all_wrappings

Call = Callable[..., Any]
Links = dict[tuple[str, str], list[Link]]
"""For a method and an event, the callbacks in firing order. It is replaced, and never changed."""
POST_INIT = "post-init"

lock = threading.RLock()
"""Held while callbacks change. Calls never take it."""
global_callbacks: list[tuple[Callback, type]] = []
live_plans: weakref.WeakSet[Plan] = weakref.WeakSet()


class Instrument(Protocol):
    """Instruments a plan as it is compiled, so that a plan without one pays nothing."""

    def wrap_stage(self, stage: Stage, call: Call) -> Call: ...
    def wrap_callback(self, binding: Binding, function: Call) -> Call: ...


@dataclass(eq=False, repr=False)
class Plan:
    """An owner changes its callbacks by replacing its plan, so calls under way keep theirs.

    A plan never refers to its owner, which reference counting can therefore free.
    """

    cls: Any
    stages: list[Stage]
    registrations: tuple[Registration, ...]
    links: Links
    probes: tuple[Instrument, ...] = ()
    calls: dict[str, Call] = field(init=False)
    events_in_use: frozenset[str] = field(init=False)
    events_that_may_act: frozenset[str] = field(init=False)
    """Those with a callback that is not marked `only_watches`."""

    def __post_init__(self) -> None:
        with lock:
            self.compile()
            live_plans.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.cls, self.registrations)

    def adding(self, registration: Registration) -> Plan:
        _check_registration(registration, self.cls, self.stages)
        links = links_with(self.links, self.stages, registration.callbacks)
        return replace(self, registrations=(*self.registrations, registration), links=links)

    def removing(self, registration: Registration) -> Plan:
        kept = tuple(other for other in self.registrations if other is not registration)
        links = links_without(self.links, registration.callbacks)
        return replace(self, registrations=kept, links=links)

    def stage(self, name: str) -> Stage:
        return next(stage for stage in self.stages if stage.name == name)

    def bindings(self, stage: Stage) -> list[Binding]:
        """The stage's callbacks in firing order."""
        return [link.binding for links in self._links_of(stage) for link in links]

    def compile(self) -> None:
        # A wrapper that is not listed calls its body too, but a miss costs more than a call.
        calls = {w.key: w.body for s in self.stages for w in all_wrappings(self.cls, s.method)}
        for stage in self.stages:
            pres, arounds, posts = map(self._probed, self._links_of(stage))
            # An override that declares a second name is enclosed by both sets of events.
            body = calls.get(stage.wrapping.key, stage.wrapping.body)
            if stage.name == "init":
                # Looked up after the body, or one that `__init__` adds could never fire.
                calls[POST_INIT] = generate_stage(stage, ([], [], posts), _do_nothing, None, None)
                posts = []
            calls[stage.wrapping.key] = self._guarded(stage, (pres, arounds, posts), body)
        self.calls = calls
        self.events_in_use = frozenset(event for (_, event), links in self.links.items() if links)
        self.events_that_may_act = frozenset(
            event
            for (_, event), links in self.links.items()
            if not all(hasattr(link.function, "__callback_only_watches__") for link in links)
        )

    def _links_of(self, stage: Stage) -> list[list[Link]]:
        return [self.links.get((stage.method, event), []) for event in stage.events]

    def _probed(self, links: list[Link]) -> list[Link]:
        for probe in self.probes:
            links = [replace(k, function=probe.wrap_callback(k.binding, k.function)) for k in links]
        return links

    def _guarded(self, stage: Stage, links: Sequence[list[Link]], body: Call) -> Call:
        outer, inner, skipped = self.cls._guard(stage.name)
        call = functools.partial(inner, body) if inner else body
        then = POST_INIT if stage.name == "init" else None
        # These forms run after their wrapper has returned, so it cannot catch a stray Skip.
        if any(links) or inner or then or stage.form in (Form.GENERATOR, Form.COROUTINE):
            call = generate_stage(stage, links, call, skipped, then)
        call = functools.partial(outer, call) if outer else call
        for probe in self.probes:
            call = probe.wrap_stage(stage, call)
        return call


def new_plan(cls: type, registrations: Iterable[Registration]) -> Plan:
    """The plan of a new instance, with every mistake reported."""
    stages, methods = stages_of(cls), method_callbacks(cls, "method")
    for callback in methods:
        check_callback(callback, cls, stages)
    registrations = tuple(registrations)
    for registration in registrations:
        _check_registration(registration, cls, stages)
    listed = [callback.source for r in registrations for callback in r.callbacks]
    refuse_misspelt_methods(cls, stages, in_use=[*listed, *(c.source for c in methods)])
    return _assemble(cls, stages, methods, registrations)


def _restore(cls: type, registrations: tuple[Registration, ...]) -> Plan:
    return _assemble(cls, stages_of(cls), method_callbacks(cls, "method"), registrations)


def _assemble(
    cls: type, stages: list[Stage], methods: list[Callback], registrations: tuple[Registration, ...]
) -> Plan:
    listed = [c for r in registrations if r.listed_by for c in r.callbacks]
    added = [c for r in registrations if not r.listed_by for c in r.callbacks]
    with lock:
        everywhere = [callback for callback, on in global_callbacks if issubclass(cls, on)]
        links = links_with({}, stages, [*listed, *methods, *added, *everywhere])
        return Plan(cls, stages, registrations, links)


def links_with(links: Links, stages: list[Stage], callbacks: Iterable[Callback]) -> Links:
    """Each callback goes behind those that it ties with."""
    extended = {key: list(some) for key, some in links.items()}
    for callback in callbacks:
        for binding in [bind(callback, s) for s in stages if callback.event in s.events]:
            if not (callback.is_global and binding.lacking):
                check_fit(binding)
                some = extended.setdefault((binding.stage.method, callback.event), [])
                bisect.insort(some, make_link(binding), key=lambda k: k.binding.callback.order)
    return extended


def links_without(links: Links, callbacks: Collection[Callback]) -> Links:
    return {
        key: [link for link in some if link.binding.callback not in callbacks]
        for key, some in links.items()
    }


def _check_registration(registration: Registration, cls: type, stages: list[Stage]) -> None:
    if registration.adapted is not None:
        in_use = [callback.source for callback in registration.callbacks]
        refuse_misspelt_methods(type(registration.adapted), stages, in_use)
    if not registration.callbacks:
        raise CallbackError(f"{registration.given!r} has no callback methods. {FORMS}")
    for callback in registration.callbacks:
        check_callback(callback, cls, stages)


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
