"""The cost of a wrapped call, beside pluggy and Ignite, and of adding callbacks."""

import asyncio
import time
import timeit
import tracemalloc

import pluggy
from ignite.engine import Engine, Events

from callback_trainer import CallbackMixin, callback_wrapper

from .timing import alternate, report

CALLS = 20_000


class Plain:
    def step(self, batch):
        pass


class Wrapped(CallbackMixin):
    @callback_wrapper
    def step(self, batch):
        pass


class PlainAsync:
    async def step(self, batch):
        pass


class WrappedAsync(CallbackMixin):
    @callback_wrapper
    async def step(self, batch):
        pass


async def pre_async(owner, batch):
    return batch


async def post_async(owner, result):
    return result


def pre(owner, batch):
    return batch


def post(owner, result):
    return result


def timer(statement, **names):
    return lambda: min(timeit.repeat(statement, globals=names, number=CALLS, repeat=3)) / CALLS


def wrapped(pres, posts):
    owner = Wrapped()
    for entry in [("pre-step", pre)] * pres + [("post-step", post)] * posts:
        owner.add_callback(*entry)
    return timer("owner.step(1)", owner=owner)


async def plain_callbacks_by_hand(owner):
    for _ in range(CALLS):
        post(owner, await owner.step(pre(owner, 1)))


async def async_callbacks_by_hand(owner):
    for _ in range(CALLS):
        await post_async(owner, await owner.step(await pre_async(owner, 1)))


async def through_the_mixin(owner):
    for _ in range(CALLS):
        await owner.step(1)


def async_timer(calls, owner):
    async def timed():
        start = time.perf_counter()
        await calls(owner)
        return time.perf_counter() - start

    return lambda: min(asyncio.run(timed()) for _ in range(3)) / CALLS


def wrapped_async(before, after):
    owner = WrappedAsync()
    owner.add_callback("pre-step", before)
    owner.add_callback("post-step", after)
    return async_timer(through_the_mixin, owner)


def build(count):
    """Add callbacks of all kinds one by one, in mixed priorities, and make one call."""

    def around(owner):
        yield

    owner, entries = Wrapped(), [("pre-step", pre), ("around-step", around), ("post-step", post)]
    for number in range(count):
        owner.add_callback(*entries[number % 3], priority=number % 7)
    owner.step(1)


def building(count):
    return lambda: timeit.timeit(lambda: build(count), number=1)


def peak_bytes(count):
    tracemalloc.start()
    build(count)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def plugins():
    spec, implementation = pluggy.HookspecMarker("bench"), pluggy.HookimplMarker("bench")

    class Hooks:
        step = spec(implementation(lambda self, batch: None))
        pre = spec(implementation(lambda self, batch: batch))
        post = spec(implementation(lambda self, result: result))

    manager = pluggy.PluginManager("bench")
    manager.add_hookspecs(Hooks)
    manager.register(Hooks())
    return manager.hook


def run(options):
    hook, engine, nanoseconds = (
        plugins(),
        Engine(lambda engine, batch: None),
        {"unit": "ns", "scale": 1e9},
    )
    sides = {"plain call": timer("owner.step(1)", owner=Plain()), "ours": wrapped(0, 0)}
    sides["pluggy"] = timer("hook.step(batch=1)", hook=hook)
    report("A wrapped empty method", alternate(sides, options.rounds), {"ours": 4}, **nanoseconds)

    for event in (Events.ITERATION_STARTED, Events.ITERATION_COMPLETED):
        engine.add_event_handler(event, lambda engine: None)
    names = {"owner": Plain(), "pre": pre, "post": post, "hook": hook, "fire": engine.fire_event}
    names |= {"started": Events.ITERATION_STARTED, "completed": Events.ITERATION_COMPLETED}
    sides = {
        "by hand": timer("post(owner, owner.step(pre(owner, 1)))", **names),
        "ours": wrapped(1, 1),
        "pluggy": timer("hook.pre(batch=1); hook.post(result=owner.step(1))", **names),
        "Ignite": timer("fire(started); owner.step(1); fire(completed)", **names),
    }
    report("One pre and one post", alternate(sides, options.rounds), {"ours": 2.5}, **nanoseconds)

    sides = {"10 callbacks": wrapped(5, 5), "100 callbacks": wrapped(50, 50)}
    report("Many callbacks", alternate(sides, options.rounds), {"100 callbacks": 10}, **nanoseconds)

    for kind, by_hand, callbacks in [
        ("plain", plain_callbacks_by_hand, (pre, post)),
        ("async", async_callbacks_by_hand, (pre_async, post_async)),
    ]:
        sides = {"by hand": async_timer(by_hand, PlainAsync()), "ours": wrapped_async(*callbacks)}
        title = f"An async method with one {kind} pre and one {kind} post"
        report(title, alternate(sides, options.rounds), {"ours": 2.5}, **nanoseconds)

    sides = {f"{count} callbacks": building(count) for count in (50, 500)}
    report("Building", alternate(sides, options.rounds), {"500 callbacks": 12})
    print(f"  {'peak memory for 500':<38}{peak_bytes(500) / 1e6:.2f} MB")
