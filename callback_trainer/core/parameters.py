"""The parameters that a wrapped method offers to its callbacks."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from inspect import Parameter
from typing import Any

from .errors import CallbackError

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_OWNER = Parameter("self", Parameter.POSITIONAL_ONLY)
_ANYTHING = [Parameter("args", VARIADIC[0]), Parameter("kwargs", VARIADIC[1])]


@dataclass(frozen=True)
class Argument:
    """Where one argument is found in a call."""

    name: str
    position: int | None
    default: Any
    packed: bool = False  # it travels inside an override's *args or **kwargs
    variadic: bool = False  # it is the method's *args or **kwargs itself

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.position is not None and self.position < len(args):
            return args[self.position]
        if self.name not in kwargs and self.default is Parameter.empty:
            raise CallbackError(f"A callback asks for {self.name!r}, but the call did not pass it.")
        return kwargs.get(self.name, self.default)

    def write(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], value: Any
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self.position is not None and self.position < len(args):
            return (*args[: self.position], value, *args[self.position + 1 :]), kwargs
        return args, {**kwargs, self.name: value}


def parameters_of(function: Callable[..., Any]) -> list[Parameter]:
    """What a callable really accepts, seen through decorators that only pass things on."""
    if not inspect.isfunction(function):
        return list(inspect.signature(function).parameters.values())
    own = list(inspect.signature(function, follow_wrapped=False).parameters.values())
    if hasattr(function, "__wrapped__") and (only_passes_on(own[1:]) or only_passes_on(own)):
        return parameters_of(function.__wrapped__)
    return own


def method_parameters(method: Any) -> list[Parameter]:
    """A method's parameters, always starting with the one that takes the instance."""
    try:
        parameters = parameters_of(method)
    except (TypeError, ValueError):  # a descriptor, or a built-in without a signature
        parameters = _ANYTHING
    if isinstance(method, staticmethod) or not parameters or parameters[0].kind not in POSITIONAL:
        return [_OWNER, *parameters]
    return parameters


def only_passes_on(parameters: Sequence[Parameter]) -> bool:
    return bool(parameters) and all(p.kind in VARIADIC for p in parameters)


def offered_arguments(
    wrapper: Sequence[Parameter], chain: Sequence[Sequence[Parameter]], *, renames: bool
) -> dict[str, Argument]:
    """The names that callbacks may use, given a method's overrides, most derived first."""
    explicit = [parameters for parameters in chain if not only_passes_on(parameters)]
    packed = len(wrapper) == 2 and only_passes_on(wrapper)
    own = explicit[0] if packed and explicit else wrapper
    offered = {
        p.name: Argument(p.name, index if p.kind in POSITIONAL else None, p.default, packed)
        for index, p in enumerate(own)
        if p.kind not in VARIADIC
    }
    by_position = [argument for argument in offered.values() if argument.position is not None]
    for ancestor in reversed(explicit) if renames else ():
        names = [p.name for p in ancestor if p.kind in POSITIONAL]
        for name, argument in zip(names, by_position, strict=False):
            if argument.name not in names:  # otherwise it has moved, not been renamed
                offered.setdefault(name, argument)
    whole = Argument("", None, Parameter.empty, variadic=True)
    return {p.name: replace(whole, name=p.name) for p in wrapper if p.kind in VARIADIC} | offered
