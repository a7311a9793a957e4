"""Compiling a stage's callbacks into one function.

Everything is decided here, when the callbacks change, so that a call runs straight through.
"""

from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

from . import dispatch
from .binding import Binding
from .codegen import define, indent, passed_on
from .markers import SET_NONE, SkipBody
from .parameters import POSITIONAL, VARIADIC, Argument
from .stage import Stage

_CALLBACK = """\
try:
    _cb_new = {call}
except _cb_Skip as _cb_skip:
    {on_skip}
except Exception as _cb_error:
    _cb_dispatch.blame(_cb_error, _cb_binding{index})
    raise"""

_BODY = """\
try:
    _cb_result = _cb_body({arguments})
except _cb_SkipBody as _cb_skip:
    return _cb_skip.result"""

_BODY_INSIDE_AROUNDS = """\
_cb_result, _cb_ending = _cb_dispatch.run_around(
    [{arounds}], lambda: _cb_body({arguments}), {method!r}
)
if _cb_ending is _cb_dispatch.Ending.SKIPPED_BEFORE_BODY:
    return _cb_skipped({owner}, _cb_result)
if _cb_ending is _cb_dispatch.Ending.SKIPPED_LATER:
    return _cb_result"""


def generate_stage(
    stage: Stage,
    calls: Sequence[tuple[Binding, Callable[..., Any]]],
    body: Callable[..., Any],
    skipped: Callable[[Any, Any], Any] | None,
    then: str | None,
) -> FunctionType:
    """A function that runs the callbacks, given in firing order, around `body`.

    It ends with the call that the owner's plan, as it is by then, holds under the key `then`.
    """
    parameters = stage.wrapping.parameters
    owner = parameters[0].name
    scope: dict[str, Any] = {"_cb_body": body, "_cb_skipped": skipped or _keep_result}
    scope |= {"_cb_dispatch": dispatch, "_cb_SET_NONE": SET_NONE, "_cb_SkipBody": SkipBody}
    scope |= {f"_cb_argument_{a.name}": a for a in stage.arguments.values()}
    before: list[str] = []
    arounds: list[str] = []
    after: list[str] = []
    for index, (binding, function) in enumerate(calls):
        scope |= {f"_cb_function{index}": function, f"_cb_binding{index}": binding}
        call = f"_cb_function{index}({', '.join(_callback_arguments(binding, index))})"
        if binding.callback.kind == "pre":
            before += _pre(binding, call, index)
        elif binding.callback.kind == "post":
            after += _post(binding, call, index)
        else:
            arounds.append(f"(_cb_binding{index}, {call})")
    middle = (_BODY_INSIDE_AROUNDS if arounds else _BODY).format(
        arounds=", ".join(arounds),
        arguments=passed_on(parameters),
        method=stage.method,
        owner=owner,
    )
    if then:
        after.append(f"{owner}._callback_plan.calls[{then!r}]({passed_on(parameters)})")
    lines = [*before, middle, *after, "return _cb_result"]
    return define(f"{stage.method}_with_callbacks", parameters, lines, scope)


def _keep_result(owner: Any, result: Any) -> Any:
    return result


def _pre(binding: Binding, call: str, index: int) -> Iterator[str]:
    on_skip = f"return _cb_skipped({binding.stage.wrapping.parameters[0].name}, _cb_skip.result)"
    yield _CALLBACK.format(call=call, index=index, on_skip=on_skip)
    targets = list(binding.named.values())
    if len(targets) == 1:
        yield _replace("_cb_new", _assignment(binding.stage, targets[0]))
        return
    yield "if _cb_new is not None:"
    yield f"    _cb_new = _cb_dispatch.unpack(_cb_new, {len(targets)}, _cb_binding{index})"
    for place, target in enumerate(targets):
        yield indent(_replace(f"_cb_new[{place}]", _assignment(binding.stage, target)))


def _post(binding: Binding, call: str, index: int) -> Iterator[str]:
    on_skip = f"raise _cb_stray_skip(_cb_binding{index}) from _cb_skip"
    yield _CALLBACK.format(call=call, index=index, on_skip=on_skip)
    if binding.result:
        yield _replace("_cb_new", "_cb_result = {}")


def _replace(new: str, assignment: str) -> str:
    value = f"None if {new} is _cb_SET_NONE else {new}"
    return f"if {new} is not None:\n    {assignment.format(value)}"


def _callback_arguments(binding: Binding, index: int) -> Iterator[str]:
    stage, named, result = binding.stage, binding.named, binding.result
    yield stage.wrapping.parameters[0].name
    if result:
        yield f"{result.name}=_cb_result" if result.kind is result.KEYWORD_ONLY else "_cb_result"
    in_step = True  # positions are faster, and hold until a parameter is left to its default
    for place, p in enumerate(binding.rest):
        if p.kind is p.VAR_KEYWORD:
            yield f"**{_other_arguments(binding)}"
        elif p.name in named:
            value = _value(stage, named[p.name])
            yield value if in_step and p.kind in POSITIONAL else f"{p.name}={value}"
        elif p.kind is p.POSITIONAL_ONLY:
            yield f"_cb_binding{index}.rest[{place}].default"
        else:
            in_step = False


def _other_arguments(binding: Binding) -> str:
    stage, callback = binding.stage, binding.callback
    others = [
        f"{a.name!r}: {_value(stage, a)}"
        for name, a in stage.arguments.items()
        if name == a.name and not a.variadic
    ]
    others += [f"**{p.name}" for p in stage.wrapping.parameters if p.kind is p.VAR_KEYWORD]
    taken = [p.name for p in callback.parameters if p.kind not in VARIADIC]
    taken += [*callback.fixed_keywords, *(a.name for a in binding.named.values())]
    return f"_cb_dispatch.without({{{', '.join(others)}}}, {tuple(taken)!r})"


def _value(stage: Stage, argument: Argument) -> str:
    if not argument.packed:
        return argument.name
    return f"_cb_argument_{argument.name}.read({_packs(stage)})"


def _assignment(stage: Stage, argument: Argument) -> str:
    if not argument.packed:
        return f"{argument.name} = {{}}"
    return f"{_packs(stage)} = _cb_argument_{argument.name}.write({_packs(stage)}, {{}})"


def _packs(stage: Stage) -> str:
    return ", ".join(p.name for p in stage.wrapping.parameters[1:])
