"""`async def` methods, and callbacks that await."""

import asyncio
import contextlib
import functools
import inspect

import pytest

from callback_trainer import (
    CallbackError,
    CallbackMixin,
    Skip,
    add_global_callback,
    callback_wrapper,
)


class Service(CallbackMixin):
    @callback_wrapper
    async def fetch(self, key: int, *, wait: object = None) -> int:
        """Fetch it."""
        await (wait or asyncio.sleep(0))
        if isinstance(key, BaseException):
            raise key
        return key + 1

    @callback_wrapper
    def plain(self):
        pass


def service(*entries):
    made = Service()
    for kind, function in entries:
        made.add_callback(f"{kind}-fetch", function)
    return made


def passing_on(function):
    @functools.wraps(function)
    def decorated(*args, **kwargs):
        return function(*args, **kwargs)

    return decorated


async def double(self, key):
    await asyncio.sleep(0)
    return key * 2


def test_the_method_stays_a_coroutine_function_with_its_signature():
    assert inspect.iscoroutinefunction(Service().fetch)
    assert str(inspect.signature(Service().fetch)) == "(key: int, *, wait: object = None) -> int"
    assert Service.fetch.__doc__ == "Fetch it."


class Doubler:
    async def __call__(self, owner, key):
        return key * 2


@pytest.mark.parametrize(
    "callback",
    [
        double,
        passing_on(double),
        functools.partial(double),
        Doubler(),
        lambda self, key: double(self, key),
        lambda self, key: key * 2,
    ],
)
def test_a_callback_is_awaited_however_it_is_written(callback):
    thing = service(("pre", callback), ("post", lambda self, result: result * 10))
    assert asyncio.run(thing.fetch(3)) == 70


@pytest.mark.parametrize("decorate", [lambda f: f, passing_on, callback_wrapper("fetch")])
def test_an_override_that_hands_on_the_coroutine_stays_async(decorate):
    class Child(Service):
        @decorate
        def fetch(self, key):
            return super().fetch(key * 2)

        async def post_fetch_callback(self, result):
            return result * 10

    assert asyncio.run(Child().fetch(3)) == 70


def test_an_override_from_a_plain_mixin_fires():
    class Plain:
        async def fetch(self, key):
            return -key

    class Mixed(Plain, Service):
        pre_fetch_callback = double

    assert asyncio.run(Mixed().fetch(3)) == -6


def test_async_is_refused_where_nothing_would_await_it():
    async def later(self):
        pass

    async def around(self):
        yield

    for name in ("plain", "__init__"):
        with pytest.raises(CallbackError, match="would not await"):
            type("Child", (Service,), {name: passing_on(later)})
    for event, callback in [("pre-plain", later), ("around-plain", around), ("post-init", later)]:
        with pytest.raises(CallbackError, match="nothing would await"):
            Service().add_callback(event, callback)
        with pytest.raises(CallbackError, match="nothing would await"):
            add_global_callback(event, callback, on=Service)
    assert Service().describe_callbacks() == "Service has no callbacks."


def test_cancellation_reaches_around_callbacks_innermost_first():
    seen = []

    async def outer(self):
        try:
            yield
        except asyncio.CancelledError:
            await asyncio.sleep(0)
            seen.append("outer")
            raise

    def inner(self):
        try:
            yield
        except asyncio.CancelledError:
            seen.append("inner")
            raise

    async def main():
        thing = service(("around", outer), ("around", inner), ("post", lambda _: seen.append(0)))
        task = asyncio.ensure_future(thing.fetch(1, wait=asyncio.Future()))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(main())
    assert seen == ["inner", "outer"]


def test_concurrent_calls_keep_their_own_arguments_and_callbacks():
    class Child(Service):
        async def fetch(self, key, *, wait=None):
            await asyncio.sleep(0)
            return await super().fetch(key, wait=wait)

        pre_fetch_callback = double

        async def around_fetch_callback(self, key):
            seen[key] = yield

    async def main():
        thing, gates = Child(), [asyncio.Future() for _ in range(3)]
        calls = asyncio.gather(*(thing.fetch(key, wait=gate) for key, gate in enumerate(gates)))
        await asyncio.sleep(0)
        thing.add_callback("post-fetch", lambda self, result: "too late")
        for gate in reversed(gates):
            gate.set_result(None)
            await asyncio.sleep(0)
        return await calls

    seen = {}
    assert asyncio.run(main()) == [1, 3, 5]
    assert seen == {0: 1, 2: 3, 4: 5}


async def swallowing(self):
    with contextlib.suppress(KeyError):
        yield


async def twice(self):
    yield
    yield


async def never(self):
    return
    yield


async def passing(self):
    yield


async def skipping(self):
    raise Skip


@pytest.mark.parametrize(
    ("entry", "key", "message"),
    [
        (("around", swallowing), KeyError(), "swallowing.* swallowed"),
        (("around", twice), 1, "twice.* yielded twice"),
        (("around", never), 1, "never.* without `yield`"),
        (("around", passing), Skip(), "Skip was raised in the body of fetch"),
        (("pre", lambda self: None), Skip(), "Skip was raised in the body of fetch"),
        (("post", skipping), 1, "Skip was raised in Service's post-fetch"),
    ],
)
def test_misuse_raises(entry, key, message):
    with pytest.raises(CallbackError, match=message):
        asyncio.run(service(entry).fetch(key))


def test_skip_from_the_body_is_an_error_without_callbacks_too():
    with pytest.raises(CallbackError, match="Skip was raised in the body of fetch"):
        asyncio.run(Service().fetch(Skip()))


def test_skip_recovers_and_outer_callbacks_get_its_result():
    seen = []

    async def outer(self):
        seen.append((yield))

    async def recover(self):
        try:
            yield
        except KeyError:
            raise Skip("recovered") from None

    thing = service(("around", outer), ("around", recover), ("post", lambda self, result: 0))
    assert [asyncio.run(thing.fetch(KeyError()))] == seen == ["recovered"]


@pytest.mark.parametrize("error", [KeyError(), StopAsyncIteration()])
def test_the_bodys_exception_passes_an_around_callback_unchanged(error):
    with pytest.raises(type(error)) as caught:
        asyncio.run(service(("around", passing)).fetch(error))
    assert caught.value is error
    assert not hasattr(error, "__notes__")


@pytest.mark.parametrize("kind", ["pre", "around", "post"])
def test_an_exception_in_a_callback_names_it(kind):
    async def failing(self):
        await asyncio.sleep(0)
        raise KeyError

    async def failing_around(self):
        yield
        await failing(self)

    with pytest.raises(KeyError) as caught:
        asyncio.run(service((kind, failing_around if kind == "around" else failing)).fetch(1))
    (note,) = caught.value.__notes__
    assert f"{kind}-fetch callback failing" in note
