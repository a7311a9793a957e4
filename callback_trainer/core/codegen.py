"""Generated functions that have a method's exact signature, a name and source lines.

Generated names start with `_cb_` to keep clear of the method's parameters.
"""

import functools
import hashlib
import inspect
import linecache
import sys
import textwrap
from collections.abc import Callable, Sequence
from inspect import Parameter
from types import CodeType, FunctionType
from typing import Any

from .errors import CallbackError
from .forms import Form, as_async_generator
from .markers import Skip, stray_skip
from .parameters import POSITIONAL, VARIADIC

GENERATED_FILE = "<callback_trainer "
"""How the file name of generated code begins."""

_WRAPPER = """\
try:
    _cb_call = {owner}._callback_plan.calls[_cb_key]
except KeyError:
    _cb_call = _cb_body
except AttributeError:
    raise _cb_not_a_mixin({owner}) from None
try:
{call}
except _cb_Skip as _cb_skip:
    raise _cb_stray_skip(_cb_where) from _cb_skip"""

# Written out, since the wrapper must itself be an async generator, and those have no `yield from`.
_PASS_ITEMS_ON = """\
_cb_items = await _cb_as_async_generator(_cb_call({arguments}))
try:
    _cb_item = await _cb_items.asend(None)
    while True:
        try:
            _cb_sent = yield _cb_item
        except GeneratorExit:
            await _cb_items.aclose()
            raise
        except BaseException as _cb_error:
            _cb_item = await _cb_items.athrow(_cb_error)
        else:
            _cb_item = await _cb_items.asend(_cb_sent)
except StopAsyncIteration:
    return"""

_CALLS = {
    Form.PLAIN: "return _cb_call({arguments})",
    Form.GENERATOR: "return _cb_call({arguments})",
    Form.COROUTINE: "return await _cb_call({arguments})",
    Form.ASYNC_GENERATOR: _PASS_ITEMS_ON,
}


def generate_wrapper(
    name: str, parameters: Sequence[Parameter], form: Form, key: str, body: Callable[..., Any]
) -> FunctionType:
    # One more coroutine would cost as much as the method's own, so where Python allows it, the
    # wrapper is a plain function that returns the coroutine and passes for `async def`.
    only_looks_async = form is Form.COROUTINE and sys.version_info >= (3, 11)
    form = Form.PLAIN if only_looks_async else form
    call = indent(_CALLS[form].format(arguments=passed_on(parameters)))
    code = _WRAPPER.format(owner=parameters[0].name, call=call)
    scope = {"_cb_key": key, "_cb_body": body, "_cb_where": f"the body of {name}()"}
    scope |= {"_cb_not_a_mixin": _not_a_mixin, "_cb_as_async_generator": as_async_generator}
    wrapper = define(name, parameters, form, [code], scope)
    if only_looks_async:
        _mark_as_coroutine_function(wrapper)
    defaults = [p for p in parameters if p.default is not p.empty]
    wrapper.__defaults__ = tuple(p.default for p in defaults if p.kind in POSITIONAL)
    wrapper.__kwdefaults__ = {p.name: p.default for p in defaults if p.kind not in POSITIONAL}
    return wrapper


def _mark_as_coroutine_function(function: FunctionType) -> None:
    if sys.version_info >= (3, 12):
        inspect.markcoroutinefunction(function)
    else:  # in Python 3.11 this flag tells `inspect`, and does not change how the code runs
        code = function.__code__
        function.__code__ = code.replace(co_flags=code.co_flags | inspect.CO_COROUTINE)


def _not_a_mixin(owner: object) -> CallbackError:
    name = type(owner).__name__
    return CallbackError(f"{name} uses @callback_wrapper, so it must inherit from CallbackMixin.")


def passed_on(parameters: Sequence[Parameter]) -> str:
    forms: dict[Any, str] = {
        Parameter.KEYWORD_ONLY: "{0}={0}",
        VARIADIC[0]: "*{0}",
        VARIADIC[1]: "**{0}",
    }
    return ", ".join(forms.get(p.kind, "{0}").format(p.name) for p in parameters)


def indent(code: str) -> str:
    return textwrap.indent(code, "    ")


def define(
    name: str,
    parameters: Sequence[Parameter],
    form: Form,
    lines: Sequence[str],
    scope: dict[str, Any],
) -> FunctionType:
    bare = inspect.Signature([Parameter(p.name, p.kind) for p in parameters])
    name = name if name.isidentifier() else "method"
    keyword = "async def" if form.is_async else "def"
    code = _compile(f"{keyword} {name}{bare}:\n" + indent("\n".join(lines)) + "\n")
    scope |= {"_cb_Skip": Skip, "_cb_stray_skip": stray_skip, "__builtins__": __builtins__}
    # A copy of the code, because the interpreter specialises it for one set of globals. The
    # function stays out of those globals, so that reference counting can free it.
    return FunctionType(code.replace(), scope)


@functools.lru_cache(maxsize=1024)
def _compile(source: str) -> CodeType:
    filename = f"{GENERATED_FILE}{hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    module = compile(source, filename, "exec")
    return next(constant for constant in module.co_consts if isinstance(constant, CodeType))
