"""`CallbackMixin`: the base class that makes wrapped methods fire callbacks."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, overload

from loguru import logger

from . import copying, pydantic_models
from .autoreload import follow_autoreload
from .entries import inherited_registrations, own_entries
from .errors import CallbackError
from .handles import CallbacksAttribute, Handle, add_entry, add_global
from .mistakes import refuse_hiding_attributes
from .moving import adopt_methods
from .plan import Plan, lock, new_plan
from .stage import Guard
from .table import format_table
from .wrapper import declared_events, ensure_wrapped

T = TypeVar("T")
# Strict pyright rejects a lambda unless it is matched with a signature of its own length.
Lambda = (
    Callable[[Any], Any]
    | Callable[[Any, Any], Any]
    | Callable[[Any, Any, Any], Any]
    | Callable[[Any, Any, Any, Any], Any]
)
logger.disable("callback_trainer")


class _InitSignature:
    """Shows `__init__` as the class's signature, where `inspect` would pick our `__new__`."""

    def __get__(self, instance: object, cls: Any) -> inspect.Signature:
        if instance is not None:
            raise AttributeError("__signature__")
        signature = inspect.signature(cls.__init__)
        return signature.replace(parameters=list(signature.parameters.values())[1:])


class CallbackMixin:
    """Fires callbacks around `__init__` and every method marked with `@callback_wrapper`.

    They come from the `callbacks` lists of all bases, from methods named like
    `pre_step_callback`, and from `add_callback`, in that order.
    """

    callbacks: ClassVar[list[Any]]
    """On a class, the entries that it adds. On an instance, all entries that are in force."""

    if TYPE_CHECKING:
        _callback_plan: Plan
    else:
        callbacks = CallbacksAttribute([])
        __signature__ = _InitSignature()

        # Hidden from type checkers, which would take its signature for the constructor's.
        def __new__(cls, /, *args, **kwargs):
            create = super().__new__
            self = create(cls) if create is object.__new__ else create(cls, *args, **kwargs)
            with lock:
                if pydantic_models.is_model(cls):
                    pydantic_models.prepare_model(cls)
                _adopt_list(cls)
                plan = new_plan(cls, inherited_registrations(cls))
            object.__setattr__(self, "_callback_plan", plan)
            return self

        def __reduce_ex__(self, protocol):
            # From protocol 2 on, an instance is made by `__new__`. All protocols can say that.
            reduced = super().__reduce_ex__(max(protocol, 2))
            is_left_alone = copying.is_rebuilt_by_its_class(self)
            return reduced if is_left_alone else copying.with_callbacks(self, reduced)

        def __copy__(self):
            inherited = getattr(super(), "__copy__", None)
            return inherited() if inherited else copying.shallow_copy(self)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        follow_autoreload(CallbackMixin)
        _adopt_list(cls)
        adopt_methods(cls)
        if pydantic_models.is_base_model(cls):
            pydantic_models.settle_init(cls)
        for _, method in declared_events(cls):
            # An inherited __init__ waits for the first instance: @dataclass may yet write one.
            if method != "__init__" or method in vars(cls):
                ensure_wrapped(cls, method)

    @overload
    def add_callback(self, event: str, fn: Lambda, priority: float | None = None) -> Handle: ...
    @overload
    def add_callback(
        self, event: Any, fn: Callable[..., Any] | None = None, priority: float | None = None
    ) -> Handle: ...
    def add_callback(
        self, event: Any, fn: Callable[..., Any] | None = None, priority: float | None = None
    ) -> Handle:
        """Add `fn` on `event`, or a callback object, to this instance alone."""
        return add_entry(self, event if fn is None else (event, fn), priority)

    def get_callback(self, cls: type[T]) -> T:
        """This instance's first callback object of that class."""
        for given in callback_objects(self):
            if isinstance(given, cls):
                return given
        raise CallbackError(f"This {type(self).__name__} has no {cls.__name__} callback.")

    def describe_callbacks(self) -> str:
        """A table of every event's callbacks, in firing order."""
        plan = self._callback_plan
        callbacks = [b.callback for stage in plan.stages for b in plan.bindings(stage)]
        rows = [
            (c.event, c.name, f"{c.priority:g}", c.origin, ", ".join(c.hides)) for c in callbacks
        ]
        if not rows:
            return f"{type(self).__name__} has no callbacks."
        return format_table(("event", "callback", "priority", "origin", "hides"), rows)

    @classmethod
    def _guard(cls, stage: str) -> Guard:
        if stage != "init":
            return Guard()
        inner = pydantic_models.keeping_plan if pydantic_models.is_model(cls) else None
        return Guard(outer=_whole_init, inner=inner)

    @classmethod
    def _adapt_callback(cls, given: Any) -> Any:
        """Lets a subclass accept callback objects that were written for another library."""
        return given


def callback_objects(owner: CallbackMixin) -> list[Any]:
    """The owner's callback objects in the order of their entries, with classes instantiated."""
    return [r.given for r in owner._callback_plan.registrations if r.given is not None]


@overload
def add_global_callback(
    event: str, fn: Lambda, on: type = ..., priority: float | None = None
) -> Handle: ...
@overload
def add_global_callback(  # type: ignore[overload-cannot-match]
    event: str, fn: Callable[..., Any], on: type = ..., priority: float | None = None
) -> Handle: ...
def add_global_callback(
    event: str, fn: Callable[..., Any], on: type = CallbackMixin, priority: float | None = None
) -> Handle:
    """Add `fn` to every instance of `on`, old and new, that has its event and parameters."""
    if not isinstance(on, type):
        raise CallbackError(f"`on` must be a class, not {on!r}. An instance has add_callback().")
    return add_global(event, fn, on, priority)


def _adopt_list(cls: Any) -> None:
    if not isinstance(vars(cls).get("callbacks"), CallbacksAttribute):
        cls.callbacks = CallbacksAttribute(own_entries(cls))


def _whole_init(init: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> None:
    name = type(owner).__name__
    logger.debug("{}: init starts", name)
    init(owner, *args, **kwargs)
    refuse_hiding_attributes(owner)
    logger.opt(lazy=True).debug("{}: init ends\n{}", lambda: name, owner.describe_callbacks)
