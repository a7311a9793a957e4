"""What generated code calls when a callback does more than return a value."""

from __future__ import annotations

from types import AsyncGeneratorType, GeneratorType, TracebackType
from typing import Any

from .binding import Binding
from .errors import CallbackError, add_note
from .markers import Skip

_STOPS = (StopIteration, StopAsyncIteration)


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


class Arounds:
    """The around-callbacks of one call that are waiting at their `yield`.

    The end of its `with` block resumes them, innermost first, with `result` or with the block's
    exception. A `Skip` leaves the block as an exception, but the callbacks get its result.
    """

    __slots__ = ("_waiting", "reached_body", "result")

    def __init__(self) -> None:
        self._waiting: list[tuple[Binding, Any]] = []
        self.reached_body = False
        self.result: Any = None

    def enter(self, binding: Binding, generator: Any) -> None:
        """Run a callback up to its `yield`. A decorator such as `@every` gives `None` to pass."""
        if generator is None:
            return
        if not isinstance(generator, GeneratorType):
            raise CallbackError(f"{binding} must be a plain generator, without @contextmanager.")
        try:
            next(generator)
        except StopIteration:
            raise _never_yielded(binding) from None
        except Exception as error:
            blame(error, binding)
            raise
        self._waiting.append((binding, generator))

    async def enter_async(self, binding: Binding, generator: Any) -> None:
        if not isinstance(generator, AsyncGeneratorType):
            return self.enter(binding, generator)
        try:
            await anext(generator)
        except StopAsyncIteration:
            raise _never_yielded(binding) from None
        except Exception as error:
            blame(error, binding)
            raise
        self._waiting.append((binding, generator))

    def handed_over(self) -> Arounds:
        """Move the callbacks to a new object, so that they outlast this one's `with` block."""
        heir = Arounds()
        heir._waiting, self._waiting = self._waiting, []
        return heir

    def __enter__(self) -> Arounds:
        return self

    async def __aenter__(self) -> Arounds:
        return self

    def __exit__(
        self, kind: Any, error: BaseException | None, frames: TracebackType | None
    ) -> None:
        while self._waiting:
            try:
                self._finish(*self._waiting.pop(), error)
            except BaseException as other:
                self.__exit__(type(other), other, other.__traceback__)
                raise
        if error is not None:
            error.__traceback__ = frames  # without the callbacks that it only passed through

    async def __aexit__(
        self, kind: Any, error: BaseException | None, frames: TracebackType | None
    ) -> None:
        while self._waiting:
            try:
                await self._finish_async(*self._waiting.pop(), error)
            except BaseException as other:
                await self.__aexit__(type(other), other, other.__traceback__)
                raise
        if error is not None:
            error.__traceback__ = frames

    def _finish(self, binding: Binding, generator: Any, error: BaseException | None) -> None:
        """Run a callback to its end. This raises only what is to take the place of `error`."""
        try:
            if error is None:
                generator.send(self.result)
            elif isinstance(error, Skip):
                generator.send(error.result)
            else:
                generator.throw(error)
        except BaseException as ending:
            if not _ended_as_expected(binding, ending, error):
                raise
        else:
            generator.close()
            raise _yielded_twice(binding)

    async def _finish_async(
        self, binding: Binding, generator: Any, error: BaseException | None
    ) -> None:
        if not isinstance(generator, AsyncGeneratorType):
            return self._finish(binding, generator, error)
        if isinstance(error, GeneratorExit):
            return await generator.aclose()  # which an event loop that ends may have done already
        try:
            if error is None:
                await generator.asend(self.result)
            elif isinstance(error, Skip):
                await generator.asend(error.result)
            else:
                await generator.athrow(error)
        except BaseException as ending:
            if not _ended_as_expected(binding, ending, error):
                raise
        else:
            await generator.aclose()
            raise _yielded_twice(binding)


def _ended_as_expected(
    binding: Binding, ending: BaseException, error: BaseException | None
) -> bool:
    """Whether the callback returned after a result, or let the `error` that it got pass."""
    if isinstance(ending, _STOPS) and ending is not error:
        if error is None or isinstance(error, Skip | GeneratorExit):
            return True
        raise CallbackError(
            f"{binding} swallowed {error!r}. Raise it again, or raise Skip(result) instead."
        ) from error
    # A generator turns a StopIteration that passes through it into a RuntimeError.
    was_turned = isinstance(error, _STOPS) and type(ending) is RuntimeError
    if ending is error or (was_turned and ending.__cause__ is error):
        return True
    if isinstance(ending, Exception):
        blame(ending, binding)
    return False


def _never_yielded(binding: Binding) -> CallbackError:
    return CallbackError(f"{binding} ended without `yield`. To skip the call, raise Skip.")


def _yielded_twice(binding: Binding) -> CallbackError:
    return CallbackError(f"{binding} yielded twice. It must yield exactly once.")
