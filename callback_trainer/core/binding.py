"""Matching a callback's parameters to a stage's, and the mistakes that this shows."""

from dataclasses import dataclass
from inspect import Parameter

from .callback import Callback
from .errors import CallbackError, suggest
from .parameters import POSITIONAL, VARIADIC, Argument
from .stage import Stage


@dataclass(frozen=True)
class Binding:
    """How to call one callback on one stage."""

    callback: Callback
    stage: Stage
    result: Parameter | None
    rest: list[Parameter]

    @property
    def named(self) -> dict[str, Argument]:
        """The arguments that the callback asks for, in its own order."""
        offered = self.stage.arguments
        asked = [p.name for p in self.rest if p.kind not in VARIADIC]
        return {name: offered[name] for name in asked if name in offered}

    @property
    def lacking(self) -> list[str]:
        required = [p.name for p in self.rest if p.kind not in VARIADIC and p.default is p.empty]
        return [name for name in required if name not in self.stage.arguments]

    def __str__(self) -> str:
        owner = self.stage.owner_class.__name__
        return f"{owner}'s {self.callback.event} callback {self.callback}"


def bind(callback: Callback, stage: Stage) -> Binding:
    rest = callback.parameters
    if rest and rest[0].kind in POSITIONAL:
        rest = rest[1:]
    if callback.kind == "post" and rest and rest[0].kind is not Parameter.VAR_KEYWORD:
        return Binding(callback, stage, rest[0], rest[1:])
    return Binding(callback, stage, None, rest)


def check_form(callback: Callback, owner: str) -> None:
    """Refuse what would be wrong on any stage."""
    parameters, problem = callback.parameters, None
    if not parameters or parameters[0].kind not in (*POSITIONAL, Parameter.VAR_POSITIONAL):
        problem = "must take the owner as its first parameter"
    elif callback.kind == "around" and not callback.form.yields:
        problem = "must be a generator: put `yield` where the method should run"
    elif callback.kind == "pre" and callback.form.yields:
        problem = "is a generator, so it would never run. Only around-callbacks yield"
    if problem:
        raise CallbackError(f"{owner}'s {callback.event} callback {callback} {problem}.")


def check_fit(binding: Binding) -> None:
    """Refuse a callback that the form of this stage's method would leave unrun."""
    callback, stage = binding.callback, binding.stage
    if callback.form.is_async and not stage.form.is_async:
        raise CallbackError(
            f"{binding} is `async def`, but {stage.method}() is not, so nothing would await it. "
            "Make it an ordinary function."
        )
    if (
        callback.kind == "post"
        and callback.form.yields
        and not (stage.form.yields and binding.result)
    ):
        raise CallbackError(
            f"{binding} is a generator, so it would never run. A post-callback yields only to "
            "wrap the result of a generator method."
        )


def check_callback(callback: Callback, cls: type, stages: list[Stage]) -> None:
    events = [event for stage in stages for event in stage.events]
    if callback.event not in events:
        raise CallbackError(
            f"{cls.__name__} has no event {callback.event!r}, which {callback} asks for. "
            + suggest(callback.event, events)
        )
    check_form(callback, cls.__name__)
    for stage in stages:
        if callback.event in stage.events:
            _check_names(bind(callback, stage))


def _check_names(binding: Binding) -> None:
    stage, callback = binding.stage, binding.callback
    if binding.lacking:
        name = binding.lacking[0]
        raise CallbackError(
            f"{binding} asks for {name!r}, which is no parameter of {stage.method}(). "
            + suggest(name, stage.arguments)
        )
    names = {name for name, argument in stage.arguments.items() if not argument.variadic}
    owner, result = callback.parameters[0].name, binding.result
    is_ambiguous = result and result.name != "result" and result.name in names
    if result and is_ambiguous and not stage.returns_type_of(result.name):
        raise CallbackError(
            f"{binding} would get the result of {stage.method}() in {result.name!r}, not that "
            f"argument. Write ({owner}, result), or ({owner}, result, {result.name}) for both."
        )
    if owner in names and len(callback.parameters) == 1:
        raise CallbackError(
            f"{binding} would get the {stage.owner_class.__name__} itself in {owner!r}, not that "
            f"argument. Write (owner), or (owner, {owner}) for both."
        )
