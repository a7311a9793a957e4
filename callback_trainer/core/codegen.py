"""Generated functions that have a method's exact signature, a name and source lines.

Generated names start with `_cb_` to keep clear of the method's parameters.
"""

import functools
import hashlib
import inspect
import linecache
import textwrap
from collections.abc import Callable, Sequence
from inspect import Parameter
from types import CodeType, FunctionType
from typing import Any

from .errors import CallbackError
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
    return _cb_call({arguments})
except _cb_Skip as _cb_skip:
    raise _cb_stray_skip(_cb_where) from _cb_skip"""


def generate_wrapper(
    name: str, parameters: Sequence[Parameter], key: str, body: Callable[..., Any]
) -> FunctionType:
    code = _WRAPPER.format(owner=parameters[0].name, arguments=passed_on(parameters))
    scope = {"_cb_key": key, "_cb_body": body, "_cb_where": f"the body of {name}()"}
    scope["_cb_not_a_mixin"] = _not_a_mixin
    wrapper = define(name, parameters, [code], scope)
    defaults = [p for p in parameters if p.default is not p.empty]
    wrapper.__defaults__ = tuple(p.default for p in defaults if p.kind in POSITIONAL)
    wrapper.__kwdefaults__ = {p.name: p.default for p in defaults if p.kind not in POSITIONAL}
    return wrapper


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
    name: str, parameters: Sequence[Parameter], lines: Sequence[str], scope: dict[str, Any]
) -> FunctionType:
    bare = inspect.Signature([Parameter(p.name, p.kind) for p in parameters])
    name = name if name.isidentifier() else "method"
    code = _compile(f"def {name}{bare}:\n" + indent("\n".join(lines)) + "\n")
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
