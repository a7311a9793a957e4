"""Refusing methods and attributes that look like callbacks or stages, but would never fire."""

import inspect
from collections.abc import Collection, Sequence
from typing import Any

from .errors import CallbackError
from .names import event_of_method, method_of_event, near_miss
from .stage import Stage, events_of


def refuse_misspelt_methods(cls: type, stages: Sequence[Stage], in_use: Collection[Any]) -> None:
    """For an owner's class or a callback object's. The functions `in_use` fire under any name."""
    events, wrapped = events_of(stages), {stage.method for stage in stages}
    for base in cls.__mro__[:-1]:
        for name, method in vars(base).items():
            if not inspect.isroutine(method) or name in wrapped or event_of_method(name):
                continue
            meant = near_miss(name, events) or _without_its_suffix(cls, name, events)
            if meant and getattr(cls, name, None) is not None and method not in in_use:
                raise CallbackError(
                    f"{base.__name__}.{name} would never fire. Did you mean {meant!r}? If it is "
                    "an ordinary method, start its name with an underscore."
                )


def _without_its_suffix(cls: type, name: str, events: frozenset[str]) -> str | None:
    """`post_step_callback` for `post_step`, unless that name has a reason of its own."""
    meant = f"{name}_callback"
    if event_of_method(meant) not in events or hasattr(cls, meant):
        return None
    # The name may come from a class that knows nothing of callbacks, as `post_init` often does.
    first = next(base for base in reversed(cls.__mro__) if name in vars(base))
    knows_callbacks = hasattr(first, "add_callback") or any(map(event_of_method, dir(first)))
    return meant if knows_callbacks else None


def refuse_assignment(owner: Any, name: str, value: Any) -> None:
    """Raise if `owner.name = value` would hide a stage, or set a callback that never fires."""
    stages = owner._callback_plan.stages
    if any(stage.method == name for stage in stages):
        if not _is_classes_own(owner, name, value):
            raise _hides_stage(owner, name)
    elif callable(value):
        events = events_of(stages)
        event = event_of_method(near_miss(name, events) or name)
        if event in events:
            raise _never_fires(owner, name, event)
    elif (event := event_of_method(name)) and event in events_of(stages):
        raise _never_fires(owner, name, event)


def refuse_hiding_attributes(owner: Any) -> None:
    """The same for what `__init__` has assigned, in a class that does not watch assignments."""
    for stage in owner._callback_plan.stages:
        if _has_own(owner, stage.method):
            raise _hides_stage(owner, stage.method)
        for event in stage.events:
            if _has_own(owner, name := method_of_event(event)):
                raise _never_fires(owner, name, event)


def _hides_stage(owner: object, name: str) -> CallbackError:
    return CallbackError(
        f"{name} is set on a {type(owner).__name__}, which hides the wrapped method {name}(). "
        "Give the attribute another name. To change the method, override it in a subclass or "
        "use add_callback()."
    )


def _never_fires(owner: object, name: str, event: str) -> CallbackError:
    return CallbackError(
        f"{name} is set on a {type(owner).__name__}, where it never fires and switches nothing "
        f"off. Use add_callback({event!r}, fn), or set {method_of_event(event)} on the class."
    )


def _is_classes_own(owner: object, name: str, value: Any) -> bool:
    is_bound = inspect.ismethod(value) and value.__self__ is owner
    return (value.__func__ if is_bound else value) is getattr(type(owner), name, None)


def _has_own(owner: object, name: str) -> bool:
    def look_up(name: str, default: Any = None) -> Any:
        try:
            return object.__getattribute__(owner, name)  # not what `__getattr__` may offer
        except AttributeError:
            return default

    if name in look_up("_modules", ()):  # where nn.Module keeps its children
        return True
    if _is_classes_own(owner, name, look_up(name)):
        return False
    # Only in doubt: before Python 3.13, vars() slows every later attribute lookup on the object.
    return name in vars(owner)
