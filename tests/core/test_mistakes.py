"""Mistakes are loud and early."""

import subprocess
import sys

import pytest
from loguru import logger

from callback_trainer import CallbackError, CallbackMixin, callback_wrapper, priority
from callback_trainer.core.mistakes import refuse_assignment


class Base(CallbackMixin):
    @callback_wrapper
    def step(self, batch):
        return batch


def observer(self):
    pass


def test_an_unknown_event_names_class_callback_place_and_the_closest():
    with pytest.raises(ValueError) as caught:
        Base().add_callback("post-setp", observer)
    assert isinstance(caught.value, CallbackError)
    for part in ("Base", "observer", f"{__file__}:{observer.__code__.co_firstlineno}"):
        assert part in str(caught.value)
    assert "Did you mean 'post-step'?" in str(caught.value)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"callbacks": [("post-setp", observer)]}, "'post-step'"),
        ({"pre_setp_callback": observer}, "'pre-step'"),
        ({"pre_step_callback": lambda self, bacth: None}, "'bacth'.*'batch'"),
        ({"around_step_callback": observer}, "must be a generator"),
        ({"pre_step_callback": lambda self: (yield)}, "would never run"),
        ({"callbacks": [("pre-step", lambda: None)]}, "owner as its first"),
        ({"callbacks": [("pre-step", 3)]}, "not callable"),
        ({"callbacks": [observer]}, r"Use \(event, fn\)"),
        ({"callbacks": [object()]}, "no callback methods"),
        (
            {"callbacks": [type("Needy", (), {"__init__": lambda self, n: None})]},
            "List an instance",
        ),
    ],
)
def test_mistakes_raise_before_init_runs(body, message):
    ran = []
    cls = type("Wrong", (Base,), {"__init__": lambda self: ran.append(1), **body})
    for _ in range(2):
        with pytest.raises(CallbackError, match=message):
            cls()
    assert ran == []


def test_a_refused_callback_leaves_the_instance_as_it_was():
    thing = Base()
    with pytest.raises(CallbackError):
        thing.add_callback("pre-step", lambda self, nothing: 1)
    with pytest.raises(CallbackError, match="number"):
        thing.add_callback("pre-step", observer, priority="high")
    assert (thing.step(1), len(thing.callbacks)) == (1, 0)


def test_a_mixin_may_wait_for_its_events():
    class Doubling(CallbackMixin):
        def pre_step_callback(self, batch):
            return batch * 2

    class Whole(Doubling, Base):
        pass

    assert Whole().step(2) == 4


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("pre_step_calback", "pre_step_callback"),
        ("post_step", "post_step_callback"),
        ("prestep_callback", "pre_step_callback"),
        ("pre_step_callbacks", "pre_step_callback"),
        ("pre_setp_calback", "pre_step_callback"),
        ("psot_step_callback", "post_step_callback"),
        ("arround_step_callback", "around_step_callback"),
        ("preStepCallback", "pre_step_callback"),
        ("after_step_callback", "post_step_callback"),
    ],
)
def test_a_near_miss_is_refused_on_owners_and_on_callback_objects(name, meant):
    with pytest.raises(CallbackError, match=f"{name}.*'{meant}'"):
        type("Owner", (Base,), {name: observer})()
    helper = type("Helper", (), {name: observer, "post_init_callback": lambda self, owner: None})
    with pytest.raises(CallbackError, match=f"{name}.*'{meant}'"):
        Base().add_callback(helper())


INNOCENT = [
    *("pre_step_callback_helper", "_pre_step_calback", "step_callback", "get_step_callback"),
    *("plot_step_callback", "test_step_callback", "pre_process", "prestep", "post_steps"),
]


@pytest.mark.parametrize("name", INNOCENT)
def test_other_names_are_ordinary_methods(name):
    assert type("Child", (Base,), {name: lambda self, batch: 0})().step(1) == 1


def test_a_name_without_the_suffix_may_have_a_reason():
    class Foreign:
        def post_init(self):
            pass

    class Child(Base, Foreign):
        def post_init(self):
            pass

        def pre_step(self, batch):
            return batch + 1

        def pre_step_callback(self, batch):
            return self.pre_step(batch)

        def post_step(self, result):
            return result * 10

        callbacks = [("post-step", post_step)]

    assert Child().step(1) == 20


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("step", observer, "hides the wrapped method step"),
        ("step", 3, "hides the wrapped method step"),
        ("pre_step_callback", observer, r"add_callback\('pre-step'"),
        ("pre_step_callback", None, "switches nothing off"),
        ("post_setp_callback", observer, r"add_callback\('post-step'"),
        ("pre_step_calback", observer, r"add_callback\('pre-step'"),
    ],
)
def test_a_class_can_refuse_assignments_that_would_be_lost(name, value, message):
    thing = Base()
    with pytest.raises(CallbackError, match=message):
        refuse_assignment(thing, name, value)
    refuse_assignment(thing, "step", thing.step)
    refuse_assignment(thing, "pre_step_callbacks", [])
    for innocent in [*INNOCENT, "post_step", "post_upload_callback"]:
        refuse_assignment(thing, innocent, observer)


def test_a_result_named_like_an_argument_is_refused_unless_it_has_that_type():
    class Typed(CallbackMixin):
        @callback_wrapper
        def step(self, batch: list[int]) -> list[int]:
            return batch

    with pytest.raises(CallbackError, match=r"\(self, result, batch\)"):
        Base().add_callback("post-step", lambda self, batch: None)
    typed = Typed()
    typed.add_callback("post-step", lambda self, batch: [*batch, 2])
    assert typed.step([1]) == [1, 2]


def test_a_forgotten_owner_is_refused():
    with pytest.raises(CallbackError, match="get the Base itself in 'batch'"):
        Base().add_callback("pre-step", lambda batch: None)


@pytest.mark.parametrize("value", [None, 0, Base().step])
def test_any_value_in_a_methods_place_hides_it(value):
    class Child(Base):
        def __init__(self):
            self.step = value

    with pytest.raises(CallbackError, match="hides the wrapped method step"):
        Child()


@pytest.mark.parametrize(("name", "message"), [("step", "hides"), ("pre_step_callback", "never")])
def test_an_attribute_in_a_methods_place_is_an_error(name, message):
    class Child(Base):
        def __init__(self):
            setattr(self, name, observer)

    with pytest.raises(CallbackError, match=message):
        Child()


@pytest.mark.parametrize("kind", ["pre", "around", "post"])
def test_an_exception_arrives_as_itself_with_a_note(kind):
    error = KeyError("mine")

    def failing(self):
        raise error

    def failing_around(self):
        yield failing(self)

    thing = Base()
    thing.add_callback(f"{kind}-step", failing_around if kind == "around" else failing)
    with pytest.raises(KeyError) as caught:
        thing.step(1)
    assert caught.value is error
    (note,) = error.__notes__
    assert f"{kind}-step callback failing" in note


class Parent(Base):
    callbacks = [("pre-step", observer)]

    def pre_step_callback(self):
        pass


class Child(Parent):
    @priority(-1)
    def pre_step_callback(self):
        pass


def test_describe_lists_order_priority_origin_and_what_is_hidden():
    child = Child()
    child.add_callback("post-step", observer, priority=2)
    assert [line.split() for line in child.describe_callbacks().splitlines()] == [
        ["event", "callback", "priority", "origin", "hides"],
        ["pre-step", "Child.pre_step_callback", "-1", "method", "Parent.pre_step_callback"],
        ["pre-step", "observer", "0", "Parent.callbacks"],
        ["post-step", "observer", "2", "instance"],
    ]


def test_logging_is_silent_until_enabled_and_formats_no_argument():
    class Unprintable:
        def __repr__(self):
            raise AssertionError("formatted")

    lines = []
    sink = logger.add(lines.append, format="{message}")
    try:
        Child()
        assert lines == []
        logger.enable("callback_trainer")
        child = Child()
        child.step(Unprintable())
    finally:
        logger.disable("callback_trainer")
        logger.remove(sink)
    assert lines == ["Child: init starts\n", f"Child: init ends\n{child.describe_callbacks()}\n"]


@pytest.mark.slow
def test_importing_keeps_sinks_and_imports_no_torch():
    program = """
import sys
from loguru import logger
logger.add(sys.stdout, format="{message}")
from callback_trainer import CallbackMixin
CallbackMixin()
logger.info("torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "False\n"
