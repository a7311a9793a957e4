"""The cost of a wrapped call, beside pluggy and Ignite."""

import timeit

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
