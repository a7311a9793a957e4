"""The four forms that a function can have: plain or `async`, with or without `yield`."""

import contextlib
import enum
import functools
import inspect
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from typing import Any


class Form(enum.Enum):
    """What calling a function gives: its result, or something that has yet to run."""

    PLAIN = enum.auto()
    GENERATOR = enum.auto()
    COROUTINE = enum.auto()
    ASYNC_GENERATOR = enum.auto()

    @property
    def is_async(self) -> bool:
        return self in (Form.COROUTINE, Form.ASYNC_GENERATOR)

    @property
    def yields(self) -> bool:
        return self in (Form.GENERATOR, Form.ASYNC_GENERATOR)


@contextlib.asynccontextmanager
async def _any_context_manager() -> AsyncIterator[None]:
    yield


def form_of(function: Any) -> Form:
    """A decorator that is a plain function is taken to pass on what it gets from underneath."""
    if inspect.iscoroutinefunction(function):
        return Form.COROUTINE
    if inspect.isasyncgenfunction(function):
        return Form.ASYNC_GENERATOR
    if inspect.isgeneratorfunction(function):
        return Form.GENERATOR
    if getattr(function, "__code__", None) is _any_context_manager.__code__:
        return Form.PLAIN  # `@asynccontextmanager` keeps the generator to itself
    if isinstance(function, functools.partial | functools.partialmethod):
        return form_of(function.func)
    if hasattr(function, "__wrapped__"):
        return form_of(function.__wrapped__)
    if callable(function) and not inspect.isroutine(function):
        return form_of(type(function).__call__)
    return Form.PLAIN


async def as_async_generator(result: Any) -> AsyncGenerator[Any, Any]:
    """A `Skip` or a post-callback may give any iterable in its place, or `None` for no items."""
    if inspect.iscoroutine(result):
        result = await result
    return result if isinstance(result, AsyncGenerator) else _items_of(result)


async def _items_of(items: Any) -> AsyncGenerator[Any, Any]:
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    elif items is not None:
        for item in items:
            yield item
