"""Random hierarchies, signatures and callbacks, compared with a slow reading of the contract."""

import asyncio
import inspect
from dataclasses import dataclass

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from callback_trainer import SET_NONE, CallbackMixin, Skip, add_global_callback, callback_wrapper

KINDS = ("pre", "around", "post")
SIGNATURES = [
    "a, b, c",
    "a, b=20, c=30",
    "a, /, b, *, c=30",
    "a=10, *rest, b=20, c=30",
    "a, b=20, c=30, **extra",
]


@dataclass(frozen=True)
class Spec:
    label: int
    kind: str
    names: tuple
    action: str
    priority: int
    awaits: bool


@dataclass
class Class:
    bases: list
    override: str | None
    listed: list
    methods: dict


def define(source, **scope):
    exec(source, scope)
    return scope["function"]


def is_async(form):
    return form in ("coroutine", "async generator")


class Items:
    """What a post-callback makes of a generator, and a `Skip` gives for one: a single item."""

    def __init__(self, source, change=lambda item: item):
        self.source, self.change = source, change

    def __iter__(self):
        return map(self.change, self.source)

    async def __aiter__(self):
        if hasattr(self.source, "__aiter__"):
            async for item in self.source:
                yield self.change(item)
        else:
            for item in self:
                yield item


def finish(form, called):
    """The result of a call, which for a generator is its only item."""

    async def wait():
        return await called if form == "coroutine" else [item async for item in called]

    result = asyncio.run(wait()) if is_async(form) else called
    (result,) = result if "generator" in form else [result]
    return result


def changed(spec, value):
    return {"watch": value, "none": None}.get(spec.action, (spec.label, value))


def make_callback(spec, form, log):
    def act(*values):
        if spec.kind == "post" and "generator" in form:
            log.append((spec.label, values[1:]))
            return None if spec.action == "watch" else Items(values[0], lambda v: changed(spec, v))
        log.append((spec.label, values))
        if spec.action == "skip" and spec.kind != "post":
            result = f"skipped by {spec.label}"
            raise Skip(Items([result]) if "generator" in form else result)
        if spec.action == "watch" or (spec.kind == "pre" and not spec.names):
            return None
        new = [SET_NONE if spec.action == "none" else (spec.label, value) for value in values]
        return new[0] if spec.kind == "post" or len(new) == 1 else tuple(new)

    names = ", ".join(["result"] * (spec.kind == "post") + list(spec.names))
    body = (
        f"act({names}); yield; log.append(label)"
        if spec.kind == "around"
        else f"return act({names})"
    )
    header = f"def function(me, {names}):"
    if spec.awaits and is_async(form):
        header = f"async {header} await sleep(0);"
    function = define(f"{header} {body}", act=act, log=log, label=-spec.label, sleep=asyncio.sleep)
    function.__callback_priority__ = spec.priority
    return function


def make_method(index, form, signature, style, log, classes):
    """A method that logs its arguments and, unless it is a root, calls the next in the MRO."""
    rest, extra = "*rest" in signature, "**extra" in signature
    values = f"(a, b, c, {'rest' if rest else ()}, {'extra' if extra else {}})"
    passed = f"a, {'*rest, b=b' if rest else 'b'}, c=c{', **extra' if extra else ''}"
    if style == "variadic":
        signature = passed = "*args, **kwargs"
        values = None
    onward = "'end'" if style == "root" else f"super(classes[{index}], self).step({passed})"
    is_root = style == "root"
    end = {
        "plain": f"return {onward}",
        "coroutine": "await sleep(0); return 'end'" if is_root else f"return await {onward}",
        "generator": "yield 'end'" if is_root else f"yield from {onward}",
        "async generator": "yield 'end'" if is_root else f"async for x in {onward}: yield x",
    }[form]
    source = f"def function(self, {signature}):\n log.append(('body', {index}, {values}))\n {end}"
    return define("async " * is_async(form) + source, log=log, classes=classes, sleep=asyncio.sleep)


def build(form, signature, hierarchy, log, functions, *, real):
    """The hierarchy with the mixin, or without it so that Python alone resolves the methods."""
    classes = []
    for index, spec in enumerate(hierarchy):
        body = {"callbacks": [(f"{s.kind}-step", functions[s]) for s in spec.listed]}
        body |= {f"{k}_step_callback": s and functions[s] for k, s in spec.methods.items()}
        if spec.override:
            body["step"] = make_method(index, form, signature, spec.override, log, classes)
        if real and spec.override in ("root", "decorated"):
            body["step"] = callback_wrapper("step")(body["step"])
        bases = [classes[i] for i in spec.bases] or [
            CallbackMixin if real and not index else object
        ]
        classes.append(type(f"C{index}", tuple(bases), body))
    return classes


def expected(form, instance, signature, hierarchy, classes, own, everywhere, call, log):
    mro = [hierarchy[classes.index(cls)] for cls in type(instance).__mro__[:-1]]
    listed = []
    for cls in reversed(mro):
        listed += [spec for spec in cls.listed if spec not in listed]
    methods = [next((c.methods[k] for c in mro if k in c.methods), None) for k in KINDS]
    local = sorted([*listed, *filter(None, methods), *own], key=lambda spec: spec.priority)
    everywhere = sorted(everywhere, key=lambda spec: spec.priority)

    bound = inspect.signature(define(f"def function({signature}): pass")).bind(*call[0], **call[1])
    bound.apply_defaults()
    values = bound.arguments

    for spec in [s for s in everywhere + local if s.kind == "pre"]:
        log.append((spec.label, tuple(values[name] for name in spec.names)))
        if spec.action == "skip":
            return f"skipped by {spec.label}"
        values.update({name: changed(spec, values[name]) for name in spec.names})
    entered = []
    for spec in [s for s in everywhere + local if s.kind == "around"]:
        log.append((spec.label, tuple(values[name] for name in spec.names)))
        if spec.action == "skip":
            log += reversed(entered)
            return f"skipped by {spec.label}"
        entered.append(-spec.label)
    posts = [s for s in local + everywhere if s.kind == "post"]
    for spec in posts if "generator" in form else ():  # they get it before it has started
        log.append((spec.label, tuple(values[name] for name in spec.names)))
    result = finish(form, instance.step(*bound.args, **bound.kwargs))
    log += reversed(entered)
    for spec in posts:
        if "generator" not in form:
            log.append((spec.label, (result, *(values[name] for name in spec.names))))
        result = changed(spec, result)
    return result


@st.composite
def scenarios(draw):
    actions = st.sampled_from(["watch", "rewrite"] * 5 + ["none", "skip"])
    names = st.lists(st.sampled_from("abc"), unique=True).map(tuple)
    priorities = st.integers(-1, 1)
    pool = [
        Spec(label, KINDS[label % 3], *map(draw, (names, actions, priorities, st.booleans())))
        for label in range(1, 10)
    ]
    some = st.lists(st.sampled_from(pool), max_size=3, unique=True)
    hierarchy = []
    count = draw(st.integers(1, 5))
    for index in range(count):
        bases = draw(st.sets(st.integers(0, index - 1), max_size=2)) if index else set()
        bases = sorted(bases | {0} if index and index == count - 1 else bases, reverse=True)
        styles = st.sampled_from([None, "exact", "variadic", "decorated"])
        methods = {spec.kind: draw(st.sampled_from([spec, spec, None])) for spec in draw(some)}
        override = draw(styles) if index else "root"
        hierarchy.append(Class(bases, override, draw(some), methods))
    signature = draw(st.sampled_from(SIGNATURES))
    args = tuple(range(1, draw(st.integers(0, 3)) + 1))
    kwargs = {name: name.upper() for name in draw(st.sets(st.sampled_from("abcd")))}
    reference = inspect.signature(define(f"def function({signature}): pass"))
    try:
        reference.bind(*args, **kwargs)
    except TypeError:
        args, kwargs = (1, 2), {"c": 3}
    # So many of one kind that they run in a loop, and are not written out one by one.
    many = [spec for spec in pool if spec.action != "skip"] * draw(st.sampled_from([0] * 7 + [7]))
    return pool, signature, hierarchy, draw(some) + many, draw(some), (args, kwargs)


SEEDED = settings(derandomize=True, deadline=None, database=None)


@pytest.mark.slow
@settings(SEEDED, max_examples=400)
@given(scenarios(), st.booleans())
def test_calls_match_the_model(scenario, parents_first):
    compare_with_model("plain", scenario, parents_first)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["coroutine", "generator", "async generator"])
@settings(SEEDED, max_examples=100)
@given(scenarios(), st.booleans())
def test_async_and_generator_methods_match_the_model(form, scenario, parents_first):
    compare_with_model(form, scenario, parents_first)


def compare_with_model(form, scenario, parents_first):
    pool, signature, hierarchy, own, everywhere, call = scenario
    log, model_log = [], []
    functions = {spec: make_callback(spec, form, log) for spec in pool}
    try:
        model = build(form, signature, hierarchy, model_log, functions, real=False)
    except TypeError:  # no consistent MRO
        assume(False)
    classes = build(form, signature, hierarchy, log, functions, real=True)
    for cls in classes[:-1] if parents_first else ():
        cls()
    instance = classes[-1]()
    for spec in own:
        instance.add_callback(f"{spec.kind}-step", functions[spec])
    handles = [add_global_callback(f"{s.kind}-step", functions[s], classes[0]) for s in everywhere]
    try:
        result = finish(form, instance.step(*call[0], **call[1]))
    finally:
        for handle in handles:
            handle.remove()
    want = expected(
        form, model[-1](), signature, hierarchy, model, own, everywhere, call, model_log
    )
    assert (result, log) == (want, model_log)
