"""An instance's callbacks, in firing order and compiled."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from .binding import Binding, bind, check_callback
from .callback import Callback, method_callbacks
from .chains import generate_stage
from .entries import FORMS, Registration
from .errors import CallbackError
from .mistakes import refuse_misspelt_methods
from .names import KINDS
from .stage import Stage, stages_of
from .wrapper import all_wrappings

Call = Callable[..., Any]
POST_INIT = "post-init"

lock = threading.RLock()
"""Held while callbacks change. Calls never take it."""
global_callbacks: list[tuple[Callback, type]] = []
live_plans: weakref.WeakSet[Plan] = weakref.WeakSet()


class Probe(Protocol):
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
    methods: list[Callback]
    registrations: tuple[Registration, ...]
    probes: tuple[Probe, ...] = ()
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
        return replace(self, registrations=(*self.registrations, registration))

    def removing(self, registration: Registration) -> Plan:
        kept = tuple(other for other in self.registrations if other is not registration)
        return replace(self, registrations=kept)

    def stage(self, name: str) -> Stage:
        return next(stage for stage in self.stages if stage.name == name)

    def bindings(self, stage: Stage) -> list[Binding]:
        """The stage's callbacks in firing order."""
        listed = [c for r in self.registrations if r.listed_by for c in r.callbacks]
        added = [c for r in self.registrations if not r.listed_by for c in r.callbacks]
        everywhere = [callback for callback, on in global_callbacks if issubclass(self.cls, on)]
        found: list[Binding] = []
        for kind, event in zip(KINDS, stage.events, strict=True):
            own = _ordered([*listed, *self.methods, *added], event, stage)
            shared = [b for b in _ordered(everywhere, event, stage) if not b.lacking]
            found += own + shared if kind == "post" else shared + own
        return found

    def compile(self) -> None:
        # A wrapper that is not listed calls its body too, but a miss costs more than a call.
        calls = {w.key: w.body for s in self.stages for w in all_wrappings(self.cls, s.method)}
        used: list[Callback] = []
        for stage in self.stages:
            bindings = self.bindings(stage)
            used += [binding.callback for binding in bindings]
            # An override that declares a second name is enclosed by both sets of events.
            body = calls.get(stage.wrapping.key, stage.wrapping.body)
            if stage.name == "init":
                # Looked up after the body, or one that `__init__` adds could never fire.
                posts = [b for b in bindings if b.callback.kind == "post"]
                calls[POST_INIT] = self._chain(stage, posts, lambda *args, **kwargs: None)
                bindings = [b for b in bindings if b.callback.kind != "post"]
            calls[stage.wrapping.key] = self._guarded(stage, bindings, body)
        self.calls, self.events_in_use = calls, frozenset(callback.event for callback in used)
        self.events_that_may_act = frozenset(
            c.event for c in used if not hasattr(c.function, "__callback_only_watches__")
        )

    def _chain(
        self,
        stage: Stage,
        bindings: list[Binding],
        body: Call,
        skipped: Call | None = None,
        then: str | None = None,
    ) -> Call:
        functions = [binding.callback.function for binding in bindings]
        for probe in self.probes:
            functions = list(map(probe.wrap_callback, bindings, functions))
        return generate_stage(
            stage, list(zip(bindings, functions, strict=True)), body, skipped, then
        )

    def _guarded(self, stage: Stage, bindings: list[Binding], body: Call) -> Call:
        outer, inner, skipped = self.cls._guard(stage.name)
        call = functools.partial(inner, body) if inner else body
        then = POST_INIT if stage.name == "init" else None
        if bindings or inner or then:
            call = self._chain(stage, bindings, call, skipped, then)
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
    return Plan(cls, stages, methods, registrations)


def _restore(cls: type, registrations: tuple[Registration, ...]) -> Plan:
    return Plan(cls, stages_of(cls), method_callbacks(cls, "method"), registrations)


def _check_registration(registration: Registration, cls: type, stages: list[Stage]) -> None:
    if registration.adapted is not None:
        in_use = [callback.source for callback in registration.callbacks]
        refuse_misspelt_methods(type(registration.adapted), stages, in_use)
    if not registration.callbacks:
        raise CallbackError(f"{registration.given!r} has no callback methods. {FORMS}")
    for callback in registration.callbacks:
        check_callback(callback, cls, stages)


def _ordered(callbacks: list[Callback], event: str, stage: Stage) -> list[Binding]:
    chosen = sorted((c for c in callbacks if c.event == event), key=lambda c: c.priority)
    return [bind(callback, stage) for callback in chosen]
