"""`callback_wrapper`, and how overrides come to be wrapped without it."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from inspect import Parameter
from typing import Any, TypeVar, overload

from .codegen import generate_wrapper
from .errors import CallbackError
from .forms import Form, form_of
from .names import canonical
from .parameters import method_parameters

F = TypeVar("F", bound=Callable[..., Any])
_keys = itertools.count()
declared_names = {"init"}
"""The event names of all classes so far. It serves only to spot misspelt global callbacks."""


@dataclass(frozen=True)
class Wrapping:
    """What a wrapper stands for.

    A wrapper looks up its `key` in the instance's plan. Only the most derived one finds callbacks
    there, so the others, reached through `super()`, call their `body` and fire nothing.
    """

    key: str
    body: Callable[..., Any]
    parameters: list[Parameter]
    form: Form
    code: object
    relays: type | None
    """The class that holds this wrapper, if it only calls what that class inherits."""


@overload
def callback_wrapper(name: F) -> F: ...
@overload
def callback_wrapper(name: str | None = None) -> Callable[[F], F]: ...
def callback_wrapper(name: Any = None) -> Any:
    """Give a method the events `pre-<name>`, `around-<name>` and `post-<name>`."""

    def declare(method: Any) -> Any:
        if isinstance(method, staticmethod | classmethod) or not callable(method):
            raise CallbackError(f"@callback_wrapper goes on an instance method, not {method!r}.")
        event = canonical(name or method.__name__.strip("_"))
        if not event.replace("-", "_").isidentifier():
            raise CallbackError(f"{event!r} cannot name an event: use letters, digits, - and _.")
        declared_names.add(event)
        wrapper = wrap(method, getattr(method, "__name__", event), form_of(method))
        vars(wrapper)["__callback_event__"] = event
        return wrapper

    if name is None or isinstance(name, str):
        return declare
    method, name = name, None
    return declare(method)


def wrapping_of(attribute: object) -> Wrapping | None:
    # functools.wraps copies the mark to outer decorators, so check that it is this function's.
    wrapping = vars(attribute).get("__wrapping__") if inspect.isfunction(attribute) else None
    return wrapping if wrapping and wrapping.code is getattr(attribute, "__code__", 0) else None


def declared_events(cls: type) -> list[tuple[str, str]]:
    """Each event of the class with the name of its method, in order of declaration."""
    found = {("init", "__init__"): None}
    for base in reversed(cls.__mro__[:-1]):
        for name, attribute in vars(base).items():
            if callable(attribute) and "__callback_event__" in getattr(attribute, "__dict__", ()):
                found[attribute.__callback_event__, name] = None
    return list(found)


def definitions(cls: type, name: str) -> Iterator[Any]:
    """The versions of a method that people wrote, most derived first."""
    for base in cls.__mro__:
        if name in vars(base):
            wrapping = wrapping_of(vars(base)[name])
            if not (wrapping and wrapping.relays):
                yield vars(base)[name]


def all_wrappings(cls: type, name: str) -> Iterator[Wrapping]:
    """Of every version of a method, also those under other decorators."""
    for base in cls.__mro__:
        attribute = vars(base).get(name)
        while inspect.isfunction(attribute):
            yield from filter(None, [wrapping_of(attribute)])
            attribute = vars(attribute).get("__wrapped__")


def is_overridden(cls: type, name: str) -> bool:
    return len(list(definitions(cls, name))) > 1


def ensure_wrapped(cls: type, name: str) -> Wrapping:
    """Make sure that the method which `cls` resolves `name` to is a wrapper."""
    holder = next(base for base in cls.__mro__ if name in vars(base))
    resolved, written = vars(holder)[name], next(definitions(cls, name))
    if isinstance(written, property) or not (callable(written) or hasattr(written, "__get__")):
        raise CallbackError(
            f"{cls.__name__}.{name} is set to {written!r}, which hides the wrapped method "
            f"{name}(). Give the attribute another name."
        )
    wrapping, form = wrapping_of(resolved), _form_of_stage(cls, name)
    if wrapping and wrapping.form is form:
        relays_rightly = wrapping.relays is holder and resolved.__wrapped__ is written
        if relays_rightly or not wrapping.relays:
            return wrapping
    own = vars(cls).get(name) is written
    setattr(cls, name, wrap(written, name, form) if own else _relay(cls, name, form, written))
    return ensure_wrapped(cls, name)


def _form_of_stage(cls: type, name: str) -> Form:
    """That of the most derived method. A plain one is taken to return what `super()` gives."""
    methods = list(definitions(cls, name))
    form = next((form for form in map(form_of, methods) if form is not Form.PLAIN), Form.PLAIN)
    declared = [form_of(method) for method in methods if hasattr(method, "__callback_event__")]
    if form is Form.COROUTINE and not (declared and declared[-1].is_async):
        raise CallbackError(
            f"{cls.__name__}.{name} is `async def`, but it overrides a method that is not, whose "
            "callers would not await it. Make it an ordinary method."
        )
    return form


def wrap(method: Any, name: str, form: Form) -> Callable[..., Any]:
    def bind_and_call(self: object, /, *args: Any, **kwargs: Any) -> Any:
        bound = method.__get__(self, type(self)) if hasattr(method, "__get__") else method
        return bound(*args, **kwargs)

    body = method if inspect.isfunction(method) else bind_and_call
    return _build(body, name, method_parameters(method), form, looks_like=method)


def _relay(cls: Any, name: str, form: Form, inherited: Any) -> Callable[..., Any]:
    """Wrap a method of a class that is not ours to change, leaving the choice to the MRO."""

    def relay(self: object, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(cls, self), name)(*args, **kwargs)

    return _build(relay, name, method_parameters(relay), form, looks_like=inherited, relays=cls)


def _build(
    body: Callable[..., Any],
    name: str,
    parameters: list[Parameter],
    form: Form,
    looks_like: Any,
    relays: type | None = None,
) -> Callable[..., Any]:
    key = f"{name}#{next(_keys)}"
    wrapper = generate_wrapper(name, parameters, form, key, body)
    functools.update_wrapper(wrapper, looks_like)
    if getattr(looks_like, "__isabstractmethod__", False):
        vars(wrapper)["__isabstractmethod__"] = True
    vars(wrapper)["__wrapping__"] = Wrapping(key, body, parameters, form, wrapper.__code__, relays)
    return wrapper
