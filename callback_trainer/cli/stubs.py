"""Writing a typed callback method for an event, from the annotations of its stage."""

import inspect
import sys
import types
import typing
from collections.abc import AsyncGenerator, Generator
from typing import Any, Literal

from ..core.errors import CallbackError, suggest
from ..core.forms import Form
from ..core.names import canonical, event_of_method, method_of_event
from ..core.stage import Stage, events_of, stages_of
from ..core.wrapper import definitions

_WIDTH = 96  # 100, once it is indented in a class


def callback_stub(cls: type, event: str) -> str:
    """The imports and the method. `event` may also be given as the method's name."""
    event, stages = event_of_method(event) or canonical(event), stages_of(cls)
    stage = next((stage for stage in stages if event in stage.events), None)
    if stage is None:
        advice = suggest(event, events_of(stages))
        raise CallbackError(f"{cls.__name__} has no event {event!r}. {advice}")
    speller = _Speller()
    write = {"pre": _pre, "around": _around, "post": _post}[event.partition("-")[0]]
    parameters, returns, advice, body = write(stage, speller)
    start = f"{'async ' if stage.form.is_async else ''}def {method_of_event(event)}("
    listed = ["self", *(f"{name}: {spelt}" for name, spelt in parameters.items())]
    header = f"{start}{', '.join(listed)}) -> {returns}:"
    if len(header) > _WIDTH:
        header = "\n".join([start, *(f"    {each}," for each in listed), f") -> {returns}:"])
    imports = [
        f"from {m} import {', '.join(sorted(n))}" for m, n in sorted(speller.imports.items())
    ]
    return "\n".join([*imports, "", header, f'    """{advice}"""', f"    {body}"]).lstrip()


def named_arguments(stage: Stage) -> list[str]:
    """Each argument once, under its present name."""
    return [n for n, a in stage.arguments.items() if n == a.name and not a.variadic]


class _Speller:
    """Writes types as source code, and collects the imports that they need."""

    def __init__(self) -> None:
        self.imports: dict[str, set[str]] = {}

    def arguments(self, stage: Stage, without: str = "") -> dict[str, str]:
        names = [name for name in named_arguments(stage) if name != without]
        return {name: self.spell(_annotation(stage, name)) for name in names}

    def spell(self, hint: Any) -> str:
        origin, parts = typing.get_origin(hint), typing.get_args(hint)
        if hint is None or hint is types.NoneType:
            return "None"
        if hint is ...:
            return "..."
        if isinstance(hint, list):  # the parameters of a Callable
            return f"[{', '.join(map(self.spell, hint))}]"
        if origin in (typing.Union, types.UnionType):
            return " | ".join(map(self.spell, parts))
        if origin is Literal:
            return f"{self._name(Literal)}[{', '.join(map(self._literal, parts))}]"
        if origin is not None:
            name = self._name(origin)
            return f"{name}[{', '.join(map(self.spell, parts))}]" if parts else name
        return self._name(hint)

    def _literal(self, value: Any) -> str:
        return f"{self._name(type(value))}.{value.name}" if hasattr(value, "name") else repr(value)

    def _name(self, thing: Any) -> str:
        """It is imported from the outermost package that offers it. What has no name is `Any`."""
        name = getattr(thing, "__qualname__", None) or getattr(thing, "__name__", "<none>")
        if "<" in name or isinstance(thing, typing.TypeVar | typing.ParamSpec):
            return self._name(Any)
        outer, path = name.partition(".")[0], thing.__module__.split(".")
        found = getattr(sys.modules.get(thing.__module__), outer, None)
        for end in range(1, len(path) + 1):
            module = ".".join(path[:end])
            if found is not None and getattr(sys.modules.get(module), outer, None) is found:
                if module != "builtins":
                    self.imports.setdefault(module, set()).add(outer)
                return str(name)
        return self._name(Any)


def _annotation(stage: Stage, name: str) -> Any:
    """From the most derived version of the method that has one."""
    for method in map(inspect.unwrap, definitions(stage.owner_class, stage.method)):
        if name in getattr(method, "__annotations__", {}):
            alone = types.SimpleNamespace(__annotations__={name: method.__annotations__[name]})
            try:
                return typing.get_type_hints(alone, getattr(method, "__globals__", {}))[name]
            except NameError:  # it is imported only for type checkers
                return Any
    return None if (stage.name, name) == ("init", "return") else Any


_Parts = tuple[dict[str, str], str, str, str]
"""A stub's parameters, its return type, its docstring and its body."""


def _pre(stage: Stage, speller: _Speller) -> _Parts:
    arguments = speller.arguments(stage)
    new = [_or_none(spelt) for spelt in arguments.values()]
    if not new:
        return arguments, "None", "Raise Skip(result) to end the call.", "return None"
    if len(new) == 1:
        return (
            arguments,
            new[0],
            f"Return a new {next(iter(arguments))}, or None to keep it.",
            "return None",
        )
    advice = "Return a tuple of new values, in which None keeps one, or None to keep all."
    return arguments, f"tuple[{', '.join(new)}] | None", advice, "return None"


def _around(stage: Stage, speller: _Speller) -> _Parts:
    ending = {Form.GENERATOR: Any, Form.ASYNC_GENERATOR: None}
    sent = speller.spell(ending.get(stage.form, _annotation(stage, "return")))
    if stage.form.is_async:
        returns = f"{speller.spell(AsyncGenerator)}[None, {sent}]"
    else:
        returns = f"{speller.spell(Generator)}[None, {sent}, None]"
    return speller.arguments(stage), returns, f"{stage.method}() runs at the yield.", "yield"


def _post(stage: Stage, speller: _Speller) -> _Parts:
    result = speller.spell(_annotation(stage, "return"))
    parameters = {"result": result} | speller.arguments(stage, without="result")
    advice = "Return a new result, or None to keep it."
    if result == "None":
        advice = f"{stage.method}() has no result."
    return parameters, _or_none(result), advice, "return None"


def _or_none(spelt: str) -> str:
    return spelt if spelt == "Any" or spelt.endswith("None") else f"{spelt} | None"
