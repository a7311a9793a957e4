"""A recipe's `callbacks`: `Name`, `Name: {arguments}`, or `event: function`."""

import contextlib
import inspect
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from ..core.errors import UserError, suggest
from ..core.names import KINDS, canonical
from .credentials import hide_in_urls, redact
from .errors import ConfigError, explain
from .imports import anchored, import_object
from .registry import find_callback

Spec = dict[str, Any]


def normalise_spec(spec: Any, folder: Path) -> Spec:
    """Any accepted form as `{name: arguments}` or `{event: import path}`."""
    if isinstance(spec, str):
        spec = {spec: None}
    elif isinstance(spec, Mapping) and isinstance(spec.get("name"), str):
        spec = {spec["name"]: {key: value for key, value in spec.items() if key != "name"}}
    if isinstance(spec, Mapping) and len(spec) == 1:
        ((name, value),) = spec.items()
        if isinstance(value, str) and canonical(str(name)).partition("-")[0] in KINDS:
            return {name: anchored(value, folder)}
        if value is None or isinstance(value, Mapping):
            return {anchored(str(name), folder): dict(value or {})}
    shown = hide_in_urls(repr(spec))
    if isinstance(spec, Mapping):  # only its names, since the values may be credentials
        shown = "{" + ", ".join(f"{name!r}: ..." for name in spec) + "}"
    raise ValueError(
        f"{shown} names no callback. Write `- Name`, `- Name: {{argument: value}}` or "
        "`- pre-step: file.py:function`. Objects go to the trainer's `callbacks` argument."
    )


def build_callback(spec: Spec) -> Any:
    ((name, value),) = spec.items()
    if isinstance(value, str):
        return name, import_object(value)
    target = find_callback(name)
    if inspect.isroutine(target):
        raise ConfigError(f"The function {name} needs an event, as in `- pre-step: {name}`.")
    if not isinstance(target, type):
        if value:
            raise ConfigError(f"{name} is an object, not a class, so it takes no arguments.")
        return target
    arguments = _checked_arguments(target, value)
    try:
        return target(**arguments)
    except ValidationError as error:
        raise explain(error, lambda key: f"{target.__name__}: ") from None
    except UserError:
        raise
    except ValueError as error:
        raise ConfigError(f"{target.__name__}: {redact(str(error))}") from None


def _checked_arguments(cls: type, arguments: Mapping[str, Any]) -> dict[str, Any]:
    signature = inspect.signature(cls)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    for name in () if takes_any else set(arguments) - set(signature.parameters):
        advice = suggest(str(name), signature.parameters)
        raise ConfigError(f"{cls.__name__} has no argument {name!r}. {advice}")
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise ConfigError(f"{cls.__name__}: {error}. Add it under the callback's name.") from None
    types = {n: bool for n, p in signature.parameters.items() if isinstance(p.default, bool)}
    with contextlib.suppress(NameError, TypeError):  # annotations need not be resolvable
        types |= typing.get_type_hints(inspect.getattr_static(cls, "__init__"))
    return {name: _convert(cls, name, value, types.get(name)) for name, value in arguments.items()}


def _convert(cls: type, name: str, value: Any, annotation: Any) -> Any:
    """Read a value as its parameter's type, so that `no` is false for a flag and else text."""
    try:
        return TypeAdapter(annotation).validate_python(value) if annotation else value
    except PydanticUserError:  # a type that pydantic does not know
        return value
    except ValidationError as error:
        raise explain(error, lambda key: f"{cls.__name__}: {name}: ") from None
