"""One callback, and where callbacks are found: in entries and in specially named methods."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from .errors import CallbackError
from .forms import Form, form_of
from .markers import check_priority
from .names import canonical, event_of_method
from .parameters import parameters_of


@dataclass(frozen=True, eq=False)
class Callback:
    """A function, the event on which it fires, and where it was found."""

    event: str
    function: Callable[..., Any]
    origin: str
    priority: float
    hides: tuple[str, ...] = ()

    @property
    def kind(self) -> str:
        return self.event.partition("-")[0]

    @property
    def is_global(self) -> bool:
        return self.origin == "global"

    @property
    def order(self) -> tuple[int, float]:
        """Sorts the callbacks of one event. The global ones enclose all others."""
        return (1 if self.kind == "post" else -1) if self.is_global else 0, self.priority

    @property
    def form(self) -> Form:
        return form_of(self.function)

    @functools.cached_property
    def parameters(self) -> list[Parameter]:
        try:
            parameters = parameters_of(self.function)
        except ValueError:
            raise CallbackError(f"{self} has no signature. Call it from a lambda.") from None
        return [p for p in parameters if p.name not in self.fixed_keywords]

    @property
    def fixed_keywords(self) -> list[str]:
        return list(self.function.keywords) if isinstance(self.function, functools.partial) else []

    @functools.cached_property
    def source(self) -> Any:
        """The function that someone wrote, under any partials and decorators."""
        function: Any = self.function
        while isinstance(function, functools.partial):
            function = function.func
        function = inspect.unwrap(function)
        return function if inspect.isroutine(function) else inspect.unwrap(type(function).__call__)

    @property
    def name(self) -> str:
        return str(self.source.__qualname__).rpartition("<locals>.")[2]

    def __str__(self) -> str:
        file, line = location(self.source)
        return f"{self.name} ({file}:{line})"


def make_callback(
    event: str, function: Any, origin: str, priority: float | None, hides: tuple[str, ...] = ()
) -> Callback:
    if not callable(function):
        raise CallbackError(f"The callback for {event!r} ({origin}) is not callable: {function!r}.")
    if priority is None:
        marked = function.func if isinstance(function, functools.partial) else function
        priority = getattr(marked, "__callback_priority__", 0)
    check_priority(priority)
    return Callback(canonical(event), function, origin, priority, hides)


def method_callbacks(holder: Any, origin: str, priority: float | None = None) -> list[Callback]:
    """The methods named as callbacks, of an owner's class or of a callback object."""
    cls = holder if isinstance(holder, type) else type(holder)
    found = []
    for name in dir(holder):
        event = event_of_method(name)
        if event and getattr(holder, name) is not None:
            hidden = [f"{base.__name__}.{name}" for base in cls.__mro__ if vars(base).get(name)][1:]
            found.append(make_callback(event, getattr(holder, name), origin, priority, (*hidden,)))
    return found


def location(function: Any) -> tuple[str, int]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else ("built-in", 0)
