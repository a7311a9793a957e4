"""What generated code calls when a callback does more than return a value."""

import enum
import inspect
from collections.abc import Callable, Generator, Sequence
from typing import Any

from .binding import Binding
from .errors import CallbackError, add_note
from .markers import Skip, SkipBody, stray_skip

Around = tuple[Binding, Generator[Any, Any, Any]]


class Ending(enum.Enum):
    """How a call inside around-callbacks ended, if not with an exception."""

    RETURNED = enum.auto()
    SKIPPED_BEFORE_BODY = enum.auto()
    SKIPPED_LATER = enum.auto()


def blame(error: BaseException, binding: Binding) -> None:
    add_note(error, f"raised in {binding}")


def unpack(value: Any, count: int, binding: Binding) -> tuple[Any, ...]:
    """The new values from a pre-callback that names no argument, or several."""
    if count and isinstance(value, tuple) and len(value) == count:
        return value
    got = f"{len(value)} values" if isinstance(value, tuple) else f"a {type(value).__name__}"
    wanted = f"a tuple ({', '.join(binding.named)}) or None" if count else "None, or name one"
    raise CallbackError(f"{binding} names {count} arguments but returned {got}. Return {wanted}.")


def without(arguments: dict[str, Any], taken: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in taken}


def run_around(
    arounds: Sequence[Around], body: Callable[[], Any], method: str
) -> tuple[Any, Ending]:
    """Run `body` inside the generators, the first outermost."""
    if not arounds:
        try:
            return body(), Ending.RETURNED
        except SkipBody as skip:
            return skip.result, Ending.SKIPPED_LATER
        except Skip as skip:
            raise stray_skip(f"the body of {method}()") from skip
    binding, generator = arounds[0]
    if not inspect.isgenerator(generator):
        raise CallbackError(f"{binding} must be a plain generator, without @contextmanager.")
    if_skipped = Ending.SKIPPED_BEFORE_BODY
    try:
        if not _advance(binding, generator.send, None):
            raise CallbackError(f"{binding} ended without `yield`. To skip the call, raise Skip.")
        try:
            outcome = run_around(arounds[1:], body, method)
        except BaseException as error:
            if_skipped = Ending.SKIPPED_LATER
            _advance(binding, generator.throw, error)
            raise CallbackError(
                f"{binding} swallowed {error!r}. Raise it again, or raise Skip(result) instead."
            ) from error
        if outcome[1] is not Ending.SKIPPED_BEFORE_BODY:
            if_skipped = Ending.SKIPPED_LATER
        if _advance(binding, generator.send, outcome[0]):
            raise CallbackError(f"{binding} yielded twice. It must yield exactly once.")
    except Skip as skip:
        return skip.result, if_skipped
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
