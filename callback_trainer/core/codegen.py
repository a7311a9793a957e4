"""All generated code: wrappers with their method's signature, and one function per stage.

Everything is decided here, when the callbacks change, so that a call runs straight through.
Generated names start with `_cb_` to keep clear of the method's parameters.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import linecache
import textwrap
from collections.abc import Callable, Iterator, Sequence
from inspect import Parameter
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from . import dispatch
from .markers import SET_NONE, Skip, Withdraw
from .parameters import POSITIONAL, VARIADIC, Argument

if TYPE_CHECKING:
    from .binding import Binding
    from .stage import Stage

_WRAPPER = """\
try:
    _cb_call = {owner}._callback_plan.calls[_cb_key]
except KeyError:
    _cb_call = _cb_body
except AttributeError:
    raise _cb_dispatch.not_a_mixin({owner}) from None
try:
    return _cb_call({arguments})
except _cb_Skip as _cb_skip:
    raise _cb_dispatch.stray_skip(_cb_where) from _cb_skip"""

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
except _cb_Withdraw as _cb_skip:
    return _cb_skip.result"""

_BODY_INSIDE_AROUNDS = """\
_cb_result, _cb_skipped = _cb_dispatch.run_around(
    [{arounds}], lambda: _cb_body({arguments}), {method!r}
)
if _cb_skipped:
    return _cb_result"""


def generate_wrapper(
    name: str, parameters: Sequence[Parameter], key: str, body: Callable[..., Any]
) -> FunctionType:
    code = _WRAPPER.format(owner=parameters[0].name, arguments=_passed_on(parameters))
    scope = {"_cb_key": key, "_cb_body": body, "_cb_where": f"the body of {name}()"}
    wrapper = _define(name, parameters, [code], scope)
    defaults = [p for p in parameters if p.default is not p.empty]
    wrapper.__defaults__ = tuple(p.default for p in defaults if p.kind in POSITIONAL)
    wrapper.__kwdefaults__ = {p.name: p.default for p in defaults if p.kind not in POSITIONAL}
    return wrapper


def generate_stage(
    stage: Stage,
    calls: Sequence[tuple[Binding, Callable[..., Any]]],
    body: Callable[..., Any],
    then: str | None,
) -> FunctionType:
    """A function that runs the callbacks, given in firing order, around `body`.

    It ends with the call that the owner's plan, as it is by then, holds under the key `then`.
    """
    parameters = stage.wrapping.parameters
    scope: dict[str, Any] = {"_cb_body": body}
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
        arounds=", ".join(arounds), arguments=_passed_on(parameters), method=stage.method
    )
    if then:
        plan = f"{parameters[0].name}._callback_plan"
        after.append(f"{plan}.calls[{then!r}]({_passed_on(parameters)})")
    lines = [*before, middle, *after, "return _cb_result"]
    return _define(f"{stage.method}_with_callbacks", parameters, lines, scope)


def _pre(binding: Binding, call: str, index: int) -> Iterator[str]:
    yield _CALLBACK.format(call=call, index=index, on_skip="return _cb_skip.result")
    targets = list(binding.named.values())
    if len(targets) == 1:
        yield _replace("_cb_new", _assignment(binding.stage, targets[0]))
        return
    yield "if _cb_new is not None:"
    yield f"    _cb_new = _cb_dispatch.unpack(_cb_new, {len(targets)}, _cb_binding{index})"
    for place, target in enumerate(targets):
        yield _indent(_replace(f"_cb_new[{place}]", _assignment(binding.stage, target)))


def _post(binding: Binding, call: str, index: int) -> Iterator[str]:
    on_skip = f"raise _cb_dispatch.stray_skip(_cb_binding{index}) from _cb_skip"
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


def _passed_on(parameters: Sequence[Parameter]) -> str:
    forms: dict[Any, str] = {
        Parameter.KEYWORD_ONLY: "{0}={0}",
        VARIADIC[0]: "*{0}",
        VARIADIC[1]: "**{0}",
    }
    return ", ".join(forms.get(p.kind, "{0}").format(p.name) for p in parameters)


def _indent(code: str) -> str:
    return textwrap.indent(code, "    ")


def _define(
    name: str, parameters: Sequence[Parameter], lines: Sequence[str], scope: dict[str, Any]
) -> FunctionType:
    bare = inspect.Signature([Parameter(p.name, p.kind) for p in parameters])
    name = name if name.isidentifier() else "method"
    code = _compile(f"def {name}{bare}:\n" + _indent("\n".join(lines)) + "\n")
    scope |= {"_cb_dispatch": dispatch, "_cb_SET_NONE": SET_NONE}
    scope |= {"_cb_Skip": Skip, "_cb_Withdraw": Withdraw, "__builtins__": __builtins__}
    # A copy of the code, because the interpreter specialises it for one set of globals. The
    # function stays out of those globals, so that reference counting can free it.
    return FunctionType(code.replace(), scope)


@functools.lru_cache(maxsize=1024)
def _compile(source: str) -> CodeType:
    filename = f"<callback_trainer {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    module = compile(source, filename, "exec")
    return next(constant for constant in module.co_consts if isinstance(constant, CodeType))
