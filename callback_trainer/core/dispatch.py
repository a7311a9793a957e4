"""What generated code calls when a callback does more than return a value."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any

from .errors import CallbackError, add_note
from .markers import Skip, Withdraw

if TYPE_CHECKING:
    from .binding import Binding

Around = tuple["Binding", Generator[Any, Any, Any]]


def blame(error: BaseException, binding: Binding) -> None:
    add_note(error, f"raised in {binding}")


def stray_skip(where: object) -> CallbackError:
    return CallbackError(f"Skip was raised in {where}. Only a pre- or around-callback can skip.")


def not_a_mixin(owner: object) -> CallbackError:
    name = type(owner).__name__
    return CallbackError(f"{name} uses @callback_wrapper, so it must inherit from CallbackMixin.")


def unpack(value: Any, count: int, binding: Binding) -> tuple[Any, ...]:
    """The new values from a pre-callback that names no argument, or several."""
    if count and isinstance(value, tuple) and len(value) == count:
        return value
    got = f"{len(value)} values" if isinstance(value, tuple) else f"a {type(value).__name__}"
    wanted = f"a tuple ({', '.join(binding.named)}) or None" if count else "None, or name one"
    raise CallbackError(f"{binding} names {count} arguments but returned {got}. Return {wanted}.")


def without(arguments: dict[str, Any], taken: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in taken}


def run_around(arounds: Sequence[Around], body: Callable[[], Any], method: str) -> tuple[Any, bool]:
    """Run `body` inside the generators, the first outermost. Returns (result, skipped)."""
    if not arounds:
        try:
            return body(), False
        except Withdraw as withdrawal:
            return withdrawal.result, True
        except Skip as skip:
            raise stray_skip(f"the body of {method}()") from skip
    binding, generator = arounds[0]
    if not inspect.isgenerator(generator):
        raise CallbackError(f"{binding} must be a plain generator, without @contextmanager.")
    try:
        if not _advance(binding, generator.send, None):
            raise CallbackError(f"{binding} ended without `yield`. To skip the call, raise Skip.")
        try:
            outcome = run_around(arounds[1:], body, method)
        except BaseException as error:
            _advance(binding, generator.throw, error)
            raise CallbackError(
                f"{binding} swallowed {error!r}. Raise it again, or raise Skip(result) instead."
            ) from error
        if _advance(binding, generator.send, outcome[0]):
            raise CallbackError(f"{binding} yielded twice. It must yield exactly once.")
    except Skip as skip:
        return skip.result, True
    finally:
        generator.close()
    return outcome


def _advance(binding: Binding, resume: Callable[[Any], Any], value: Any) -> bool:
    """Run an around-callback up to a `yield` (true) or to its end (false)."""
    try:
        resume(value)
    except StopIteration:
        return False
    except Exception as error:
        # A generator turns a StopIteration that passes through it into a RuntimeError.
        if isinstance(value, StopIteration) and error.__cause__ is value:
            raise value from None
        if error is not value:
            blame(error, binding)
        raise
    return True
