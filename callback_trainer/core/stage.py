"""A wrapped method as one class sees it."""

import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from .forms import Form
from .names import KINDS
from .parameters import Argument, method_parameters, offered_arguments
from .wrapper import Wrapping, declared_events, definitions, ensure_wrapped


class Guard(NamedTuple):
    """A class's own bookkeeping for a stage, which no callback or override can displace.

    `outer` encloses the whole call with its callbacks. `inner` encloses the most derived method,
    and may raise `SkipBody`. Both are called as `guard(call, owner, *args, **kwargs)`. If a
    callback skips the call before it gets to `inner`, the result is `skipped(owner, result)`.
    """

    outer: Callable[..., Any] | None = None
    inner: Callable[..., Any] | None = None
    skipped: Callable[[Any, Any], Any] | None = None


@dataclass(frozen=True)
class Stage:
    """A wrapped method under one event name, and the arguments that its callbacks can name."""

    name: str
    method: str
    owner_class: type
    wrapping: Wrapping
    arguments: dict[str, Argument]

    @property
    def form(self) -> Form:
        return self.wrapping.form

    @functools.cached_property
    def events(self) -> list[str]:
        return [f"{kind}-{self.name}" for kind in KINDS]

    def returns_type_of(self, name: str) -> bool:
        """Whether any version of the method is annotated to return that parameter's type."""
        annotated = (
            inspect.unwrap(method).__annotations__
            for method in definitions(self.owner_class, self.method)
            if inspect.isfunction(method) and inspect.isfunction(inspect.unwrap(method))
        )
        return any(name in types and types[name] == types.get("return") for types in annotated)


def events_of(stages: Iterable[Stage]) -> frozenset[str]:
    return frozenset(event for stage in stages for event in stage.events)


def stages_of(cls: type) -> list[Stage]:
    stages = []
    for name, method in declared_events(cls):
        wrapping = ensure_wrapped(cls, method)
        chain = [method_parameters(version)[1:] for version in definitions(cls, method)]
        arguments = offered_arguments(wrapping.parameters[1:], chain, renames=method != "__init__")
        stages.append(Stage(name, method, cls, wrapping, arguments))
    return stages
