"""Generator methods. Each test that takes `rows` runs on a plain and on an async one."""

import asyncio
import contextlib
import inspect

import pytest

from callback_trainer import CallbackError, CallbackMixin, Skip, callback_wrapper


class Watched(CallbackMixin):
    def __init__(self):
        self.seen = []

    def around_rows_callback(self):
        self.seen.append("open")
        try:
            self.seen.append(("end", (yield)))
        except BaseException as error:
            self.seen.append(type(error))
            raise


class Plain(Watched):
    @callback_wrapper
    def rows(self, count=2):
        try:
            for number in range(count):
                try:
                    self.seen.append((yield number))
                except KeyError:
                    yield "caught"
        finally:
            self.seen.append("left")


class Async(Watched):
    @callback_wrapper
    async def rows(self, count=2):
        try:
            for number in range(count):
                try:
                    self.seen.append((yield number))
                except KeyError:
                    yield "caught"
        finally:
            await asyncio.sleep(0)
            self.seen.append("left")


class Driver:
    """Drives an async generator as if it were a plain one."""

    def __init__(self, generator, loop):
        self.generator, self.loop = generator, loop

    def run(self, method, *arguments):
        async def step():
            return await getattr(self.generator, method)(*arguments)

        try:
            return self.loop.run_until_complete(step())
        except StopAsyncIteration:
            raise StopIteration from None

    def __iter__(self):
        return self

    def __next__(self):
        return self.send(None)

    def send(self, value):
        return self.run("asend", value)

    def throw(self, error):
        return self.run("athrow", error)

    def close(self):
        self.run("aclose")


@pytest.fixture(params=[Plain, Async])
def thing(request):
    return request.param()


@pytest.fixture
def rows(thing):
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        yield thing.rows if isinstance(thing, Plain) else lambda *a: Driver(thing.rows(*a), loop)
        loop.run_until_complete(loop.shutdown_asyncgens())


def tenfold(self, result):
    if isinstance(self, Plain):
        return (10 * row for row in result)
    return (10 * row async for row in result)


def test_callbacks_enclose_the_body_until_it_is_exhausted(thing, rows):
    thing.add_callback("pre-rows", lambda self, count: count + 1)
    assert list(rows(1)) == [0, 1]
    assert thing.seen == ["open", None, None, "left", ("end", None)]


def test_send_and_throw_pass_through(thing, rows):
    generator = rows()
    assert [next(generator), generator.send("a"), generator.throw(KeyError())] == [0, 1, "caught"]
    error = OSError()
    with pytest.raises(OSError) as caught:
        generator.throw(error)
    assert caught.value is error
    assert thing.seen == ["open", "a", "left", OSError]


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_closing_ends_the_body_and_then_the_callbacks(thing, rows, is_wrapped):
    if is_wrapped:
        thing.add_callback("post-rows", tenfold)
    generator = rows()
    next(generator)
    generator.close()
    assert thing.seen == ["open", "left", GeneratorExit]


def test_a_post_callback_may_wrap_or_replace_the_iterator(thing, rows):
    with thing.add_callback("post-rows", tenfold):
        assert list(rows(3)) == [0, 10, 20]
    assert thing.seen[-1] == ("end", None)
    thing.add_callback("post-rows", lambda self, result: ["other"])
    assert list(rows()) == ["other"]
    assert thing.seen[-2:] == ["open", GeneratorExit]


def test_a_post_callback_that_fails_leaves_nothing_open(thing, rows):
    thing.add_callback("post-rows", lambda self: 1 / 0)
    with pytest.raises(ZeroDivisionError) as caught:
        list(rows())
    assert thing.seen == ["open", GeneratorExit]
    assert "post-rows" in caught.value.__notes__[0]


def test_a_post_callback_may_be_a_generator_itself(thing, rows):
    def plain(self, result):
        for row in result:
            yield -row

    async def awaiting(self, result):
        async for row in result:
            yield -row

    thing.add_callback("post-rows", plain if isinstance(thing, Plain) else awaiting)
    assert list(rows(3)) == [0, -1, -2]


def test_a_skip_before_the_body_gives_its_result_and_fires_no_post_callback(thing, rows):
    def cached(self):
        raise Skip(["cached"])
        yield

    thing.add_callback("around-rows", cached)
    thing.add_callback("post-rows", tenfold)
    assert list(rows()) == ["cached"]
    assert thing.seen == ["open", ("end", ["cached"])]


@pytest.mark.parametrize("rest", [None, ["spare"]])
def test_a_skip_after_a_failure_gives_the_remaining_items(thing, rows, rest):
    class Failing(type(thing)):
        def around_rows_callback(self):
            try:
                yield
            except TypeError:
                raise Skip(rest) from None

    thing.add_callback("around-rows", Failing.around_rows_callback)
    assert list(rows("no number")) == (rest or [])
    assert thing.seen == ["open", "left", ("end", rest)]


@pytest.mark.parametrize("cls", [Plain, Async])
@pytest.mark.parametrize("body", [{}, {"around_rows_callback": None}])
def test_skip_from_the_body_is_an_error(cls, body):
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        generator = type("Child", (cls,), body)().rows()
        generator = generator if cls is Plain else Driver(generator, loop)
        next(generator)
        with pytest.raises(CallbackError, match="Skip was raised in the body of rows"):
            generator.throw(Skip())


def test_a_generator_that_is_never_read_leaves_nothing_open():
    plain, awaiting = Plain(), Async()
    plain.rows(), awaiting.rows()
    assert (plain.seen, awaiting.seen) == (["open", GeneratorExit], [])


def test_the_value_that_a_generator_returns_is_kept():
    class Child(Plain):
        def rows(self):
            yield from super().rows(1)
            return "total"

    def reader():
        yield (yield from thing.rows())

    thing = Child()
    assert list(reader()) == [0, "total"]
    assert thing.seen == ["open", None, "left", ("end", "total")]


def test_a_plain_override_may_hand_on_an_iterator_or_do_all_the_work():
    class Mapped(Plain):
        def rows(self):
            return map(str, super().rows(1))

    class Listed(Plain):
        def rows(self):
            return list(super().rows(1))

    class HandedOn(Async):
        def rows(self):
            return super().rows(1)

    async def read(generator):
        return [row async for row in generator]

    things = Mapped(), Listed(), HandedOn()
    results = list(things[0].rows()), things[1].rows(), asyncio.run(read(things[2].rows()))
    assert results == (["0"], [0], [0])
    assert [thing.seen[:3] for thing in things] == [["open", None, "left"]] * 3


def test_context_managers_stay_context_managers():
    class Session(Watched):
        @callback_wrapper
        @contextlib.contextmanager
        def rows(self):
            yield 1

        @callback_wrapper
        @contextlib.asynccontextmanager
        async def connect(self):
            yield 2

    async def main():
        with Session().rows() as one:
            async with Session().connect() as two:
                return one, two

    assert asyncio.run(main()) == (1, 2)


def test_an_async_generator_takes_callbacks_that_await_and_a_plain_one_does_not():
    async def around(self):
        try:
            yield
        finally:
            await asyncio.sleep(0)
            self.seen.append("released")

    async def main(thing):
        async with contextlib.aclosing(thing.rows()) as generator:
            await anext(generator)

    thing = Async()
    thing.add_callback("around-rows", around)
    asyncio.run(main(thing))
    assert thing.seen == ["open", "left", "released", GeneratorExit]
    assert inspect.isasyncgenfunction(thing.rows)
    with pytest.raises(CallbackError, match="nothing would await"):
        Plain().add_callback("around-rows", around)
