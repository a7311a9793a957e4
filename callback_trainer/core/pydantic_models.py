"""What a pydantic model needs to keep its callbacks, since validation replaces its `__dict__`."""

from collections.abc import Callable
from typing import Any

from .entries import inherited_registrations, lists_event
from .errors import CallbackError
from .names import KINDS, method_of_event
from .plan import Plan, new_plan
from .wrapper import definitions, ensure_wrapped

_set_aside: dict[int, Plan] = {}
"""The plans of the models that are being validated, by `id`."""


class _ModelsPlan:
    """A model's `_callback_plan`. It is made on first use if validation has dropped it."""

    def __get__(self, model: Any, cls: Any = None) -> Any:
        if model is None:
            return self
        plan = _set_aside.get(id(model)) or vars(model).get("_callback_plan")
        if plan is None:
            plan = new_plan(type(model), inherited_registrations(type(model)))
            plan = vars(model).setdefault("_callback_plan", plan)
        return plan

    def __set__(self, model: Any, plan: Plan) -> None:
        if id(model) in _set_aside:
            _set_aside[id(model)] = plan
        else:
            vars(model)["_callback_plan"] = plan


def is_model(cls: type) -> bool:
    """A `BaseModel` from its definition on, and a pydantic dataclass once it is decorated."""
    return hasattr(cls, "__pydantic_validator__")


def is_base_model(cls: type) -> bool:
    return is_model(cls) and hasattr(cls, "model_validate")


def keeping_plan(validate: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `validate` with the plan out of its way."""
    if id(model) in _set_aside:
        return validate(model, *args, **kwargs)
    _set_aside[id(model)] = model._callback_plan
    del vars(model)["_callback_plan"]
    try:
        return validate(model, *args, **kwargs)
    finally:
        vars(model)["_callback_plan"] = _set_aside.pop(id(model))


def prepare_model(cls: Any) -> None:
    """Before the first instance is made."""
    if "callbacks" in cls.__pydantic_fields__:
        raise CallbackError(
            f"{cls.__name__} has a field named callbacks, whose entries would never fire. Write "
            "`callbacks: ClassVar[list[Any]] = [...]`, or give the field another name."
        )
    if "_callback_plan" in vars(cls):
        return
    cls._callback_plan = _ModelsPlan()
    config = cls.model_config if is_base_model(cls) else cls.__pydantic_config__
    if config.get("validate_assignment"):
        assign = cls.__setattr__
        cls.__setattr__ = lambda model, name, value: keeping_plan(assign, model, name, value)


def settle_init(cls: Any) -> None:
    """As the class is defined, pydantic looks for an `__init__` for `model_validate` to call.

    It is to find one if `init` has callbacks, and otherwise to see only its own.
    """
    events = [f"{kind}-init" for kind in KINDS]
    has_callbacks = any(
        getattr(cls, method_of_event(e), None) or lists_event(cls, e) for e in events
    )
    if has_callbacks and next(definitions(cls, "__init__")).__qualname__ == "BaseModel.__init__":

        def __init__(self: Any, /, **data: Any) -> None:
            super(cls, self).__init__(**data)

        cls.__init__ = __init__
    ensure_wrapped(cls, "__init__")
