"""Keeping the around-callbacks of a generator method open for as long as its generator is.

Python has no `yield from` for async generators, and none for a generator that has been started,
so items, `send` and `throw` are passed on by hand.
"""

import contextlib
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator
from typing import Any

from .dispatch import Arounds
from .forms import as_async_generator
from .markers import Skip, stray_skip


def enclose(result: Any, arounds: Arounds, where: str) -> Any:
    """What a generator method gives, with the callbacks' ends put off until its own."""
    if not isinstance(result, Iterator):  # an override or a decorator has done all the work
        return result
    generator = result if isinstance(result, Generator) else (item for item in result)
    enclosed = _enclosed(generator, arounds.handed_over(), where)
    next(enclosed)  # into its `with` block, so that closing it unread ends the callbacks too
    return enclosed


def _enclosed(
    generator: Generator[Any, Any, Any], arounds: Arounds, where: str
) -> Generator[Any, Any, Any]:
    try:
        with arounds, contextlib.closing(generator):
            item = None
            try:
                while True:
                    try:
                        sent = yield item
                    except GeneratorExit:
                        raise
                    except BaseException as error:
                        item = generator.throw(error)
                    else:
                        item = generator.send(sent)
            except StopIteration as stop:
                arounds.result = stop.value
            except Skip as skip:
                raise stray_skip(where) from skip
    except Skip as skip:
        if isinstance(skip.result, Iterable):
            yield from skip.result
        return skip.result
    return arounds.result


async def enclose_async(result: Any, arounds: Arounds, where: str) -> AsyncGenerator[Any, Any]:
    enclosed = _enclosed_async(await as_async_generator(result), arounds.handed_over(), where)
    await anext(enclosed)
    return enclosed


async def _enclosed_async(
    generator: AsyncGenerator[Any, Any], context: Any, where: str
) -> AsyncGenerator[Any, Any]:
    try:
        async with context, contextlib.aclosing(generator):
            item = None
            try:
                while True:
                    try:
                        sent = yield item
                    except GeneratorExit:
                        raise
                    except BaseException as error:
                        item = await generator.athrow(error)
                    else:
                        item = await generator.asend(sent)
            except StopAsyncIteration:
                pass
            except Skip as skip:
                raise stray_skip(where) from skip
    except Skip as skip:
        async for item in await as_async_generator(skip.result):
            yield item


async def closing_too(result: Any, inner: AsyncGenerator[Any, Any], where: str) -> Any:
    """A post-callback's `result`, which closes `inner` when it ends, as `async for` does not."""
    if result is inner:
        return result
    closing = _enclosed_async(await as_async_generator(result), contextlib.aclosing(inner), where)
    await anext(closing)
    return closing


def close(result: Any) -> None:
    if isinstance(result, Generator):
        result.close()
