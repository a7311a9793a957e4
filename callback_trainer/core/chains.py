"""Compiling a stage's callbacks into one function.

Everything is decided here, when the callbacks change, so that a call runs straight through.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from types import CoroutineType, FunctionType
from typing import Any

from . import dispatch, generators
from .binding import Binding
from .codegen import define, indent, passed_on
from .forms import Form
from .markers import SET_NONE, SkipBody
from .names import KINDS
from .parameters import POSITIONAL, VARIADIC, Argument
from .stage import Stage

_MOST_WRITTEN_OUT = 16
"""More callbacks of one kind run in a loop: a little slower, but one more compiles no new code."""

_CALLBACK = """\
try:
{call}
except _cb_Skip as _cb_skip:
    {on_skip}
except Exception as _cb_error:
    _cb_dispatch.blame(_cb_error, $binding)
    raise"""

_BODY = """\
try:
    _cb_result = {body}
except _cb_SkipBody as _cb_skip:
    return _cb_skip.result
except _cb_Skip as _cb_skip:
    raise _cb_stray_skip(_cb_where) from _cb_skip"""

_BODY_INSIDE_AROUNDS = """\
try:
    {with_} _cb_dispatch.Arounds() as _cb_arounds:
{enter}
        _cb_arounds.reached_body = True
        try:
            _cb_result = _cb_arounds.result = {body}
        except _cb_SkipBody:
            raise
        except _cb_Skip as _cb_skip:
            raise _cb_stray_skip(_cb_where) from _cb_skip
except _cb_Skip as _cb_skip:
    return _cb_skip.result if _cb_arounds.reached_body else _cb_skipped({owner}, _cb_skip.result)"""

_BODIES = {
    Form.PLAIN: "_cb_body({})",
    Form.COROUTINE: "await _cb_body({})",
    Form.GENERATOR: "_cb_items.enclose(_cb_body({}), _cb_arounds, _cb_where)",
    Form.ASYNC_GENERATOR: "await _cb_items.enclose_async(_cb_body({}), _cb_arounds, _cb_where)",
}

# A generator's around-callbacks are still open while its post-callbacks run.
_POSTS = {
    Form.GENERATOR: """\
_cb_enclosed = _cb_result
try:
{}
except BaseException:
    _cb_items.close(_cb_enclosed)
    raise""",
    Form.ASYNC_GENERATOR: """\
_cb_enclosed = _cb_result
try:
{}
except BaseException:
    await _cb_enclosed.aclose()
    raise
_cb_result = await _cb_items.closing_too(_cb_result, _cb_enclosed, _cb_where)""",
}


@dataclass(frozen=True, slots=True, eq=False)
class Link:
    """One callback of a stage, with the code that calls it and uses what it returns."""

    binding: Binding
    function: Callable[..., Any]
    code: str
    """It has `$function` and `$binding` for those two, so callbacks of one shape share it."""


def make_link(binding: Binding) -> Link:
    call = f"$function({', '.join(_callback_arguments(binding))})"
    write = {"pre": _pre, "around": _around, "post": _post}[binding.callback.kind]
    return Link(binding, binding.callback.function, sys.intern("\n".join(write(binding, call))))


def generate_stage(
    stage: Stage,
    links: Sequence[Sequence[Link]],
    body: Callable[..., Any],
    skipped: Callable[[Any, Any], Any] | None,
    then: str | None,
) -> FunctionType:
    """A function that runs the pre-, around- and post-callbacks in `links` around `body`.

    It ends with the call that the owner's plan, as it is by then, holds under the key `then`.
    For an async generator it is a coroutine, which gives the items to pass on.
    """
    parameters, form = stage.wrapping.parameters, stage.form
    owner, arguments = parameters[0].name, passed_on(parameters)
    scope: dict[str, Any] = {"_cb_body": body, "_cb_skipped": skipped or _keep_result}
    scope |= {"_cb_dispatch": dispatch, "_cb_SET_NONE": SET_NONE, "_cb_SkipBody": SkipBody}
    scope |= {"_cb_items": generators, "_cb_type": type, "_cb_Coroutine": CoroutineType}
    scope |= {f"_cb_argument_{a.name}": a for a in stage.arguments.values()}
    scope["_cb_where"] = f"the body of {stage.method}()"
    before, enter, after = (
        "\n".join(_in_turn(kind, some, scope)) for kind, some in zip(KINDS, links, strict=True)
    )
    middle = (_BODY_INSIDE_AROUNDS if enter or form.yields else _BODY).format(
        with_="async with" if form.is_async else "with",
        enter=indent(indent(enter)),
        body=_BODIES[form].format(arguments),
        owner=owner,
    )
    if after and form.yields:
        after = _POSTS[form].format(indent(after))
    last = f"{owner}._callback_plan.calls[{then!r}]({arguments})" if then else ""
    lines = [line for line in (before, middle, after, last, "return _cb_result") if line]
    return define(f"{stage.method}_with_callbacks", parameters, form, lines, scope)


def _in_turn(kind: str, links: Sequence[Link], scope: dict[str, Any]) -> Iterator[str]:
    """Code that runs the links one after another. What it refers to is put into `scope`."""
    if len(links) <= _MOST_WRITTEN_OUT:
        for index, link in enumerate(links):
            function, binding = f"_cb_{kind}{index}", f"_cb_{kind}_binding{index}"
            scope |= {function: link.function, binding: link.binding}
            yield _filled(link.code, function, binding)
        return
    scope[f"_cb_{kind}_links"] = links
    yield f"for _cb_link in _cb_{kind}_links:"
    yield "    _cb_function = _cb_link.function"
    *others, last = dict.fromkeys(map(attrgetter("code"), links))
    for index, code in enumerate(others):
        scope[f"_cb_{kind}_code{index}"] = code
        yield f"    if _cb_link.code is _cb_{kind}_code{index}:"
        yield indent(indent(_filled(code, "_cb_function", "_cb_link.binding") + "\ncontinue"))
    yield indent(_filled(last, "_cb_function", "_cb_link.binding"))


def _filled(code: str, function: str, binding: str) -> str:
    return code.replace("$function", function).replace("$binding", binding)


def _keep_result(owner: Any, result: Any) -> Any:
    return result


def _pre(binding: Binding, call: str) -> Iterator[str]:
    on_skip = f"return _cb_skipped({binding.stage.wrapping.parameters[0].name}, _cb_skip.result)"
    yield _guarded_call(binding, call, on_skip)
    targets = list(binding.named.values())
    if len(targets) == 1:
        yield _replace("_cb_new", _assignment(binding.stage, targets[0]))
        return
    yield "if _cb_new is not None:"
    yield f"    _cb_new = _cb_dispatch.unpack(_cb_new, {len(targets)}, $binding)"
    for place, target in enumerate(targets):
        yield indent(_replace(f"_cb_new[{place}]", _assignment(binding.stage, target)))


def _around(binding: Binding, call: str) -> Iterator[str]:
    enter = "await _cb_arounds.enter_async" if binding.stage.form.is_async else "_cb_arounds.enter"
    yield f"{enter}($binding, {call})"


def _post(binding: Binding, call: str) -> Iterator[str]:
    yield _guarded_call(binding, call, "raise _cb_stray_skip($binding) from _cb_skip")
    if binding.result:
        yield _replace("_cb_new", "_cb_result = {}")


def _guarded_call(binding: Binding, call: str, on_skip: str) -> str:
    call = f"_cb_new = {call}"
    if binding.stage.form.is_async:  # by what it returns, so that a lambda can stand for it too
        call += "\nif _cb_type(_cb_new) is _cb_Coroutine:\n    _cb_new = await _cb_new"
    return _CALLBACK.format(call=indent(call), on_skip=on_skip)


def _replace(new: str, assignment: str) -> str:
    value = f"None if {new} is _cb_SET_NONE else {new}"
    return f"if {new} is not None:\n    {assignment.format(value)}"


def _callback_arguments(binding: Binding) -> Iterator[str]:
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
            yield f"$binding.rest[{place}].default"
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
