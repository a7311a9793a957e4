"""A class with callbacks stays an ordinary class."""

import copy
import gc
import inspect
import pickle
import traceback
import typing
import weakref

import pytest

from callback_trainer import CallbackMixin, add_global_callback, callback_wrapper


class Counter:
    def __init__(self):
        self.count = 0

    def pre_step_callback(self, owner):
        self.count += 1


def add_one(self, batch):
    return batch + 1


class Thing(CallbackMixin):
    callbacks = [("post-step", lambda self, result: result * 10), Counter]

    def __init__(self, size: int = 1):
        self.size = size

    @callback_wrapper
    def step(self, batch: int, *, scale: float = 1) -> float:
        """Take a step."""
        return batch / scale


def test_signatures_docstrings_and_types_survive():
    class Child(Thing):
        def step(self, batch: int) -> int:
            """Mine."""

    class Heir(Thing):
        pass

    assert str(inspect.signature(Thing().step)) == "(batch: int, *, scale: float = 1) -> float"
    assert str(inspect.signature(Heir)) == "(size: int = 1)"
    assert (Thing.step.__doc__, Child.step.__doc__) == ("Take a step.", "Mine.")
    assert Thing.step.__qualname__ == "Thing.step"
    assert typing.get_type_hints(Child.step) == {"batch": int, "return": int}
    assert "batch / scale" in inspect.getsource(Thing.step)


def test_a_wrong_call_fails_as_usual():
    with pytest.raises(TypeError, match=r"step\(\) missing 1 required positional argument"):
        Thing().step()


def test_every_frame_of_a_traceback_shows_its_source():
    with pytest.raises(ZeroDivisionError) as caught:
        Thing().step(1, scale=0)
    frames = traceback.extract_tb(caught.value.__traceback__)
    assert len(frames) == 4
    assert all(frame.line for frame in frames)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_instances_pickle_and_deep_copy_with_their_callbacks(clone):
    thing = Thing()
    thing.handle = thing.add_callback("pre-step", add_one)
    thing.step(1)
    other = clone(thing)
    assert other.step(1) == 20
    assert (thing.get_callback(Counter).count, other.get_callback(Counter).count) == (1, 2)
    other.handle.remove()
    assert (thing.step(1), other.step(1)) == (20, 10)
    with add_global_callback("pre-step", add_one, on=Thing):
        assert other.step(1) == 20


def test_a_shallow_copy_has_its_own_additions():
    thing = Thing()
    copy.copy(thing).add_callback("pre-step", add_one)
    assert thing.step(1) == 10


def test_reference_counting_alone_frees_owner_and_callback_objects():
    gc.disable()
    try:
        thing = Thing()
        handle = thing.add_callback("pre-step", add_one)
        thing.step(1)
        references = [weakref.ref(thing), weakref.ref(thing.get_callback(Counter))]
        del thing
        assert [reference() for reference in references] == [None, None]
        handle.remove()
    finally:
        gc.enable()


@pytest.mark.parametrize("order", [1, -1])
def test_it_mixes_with_generic_and_other_class_keywords(order):
    class Tagged:
        def __init_subclass__(cls, tag, **kwargs):
            super().__init_subclass__(**kwargs)
            cls.tag = tag

    class Box(*[Thing, Tagged][::order], typing.Generic[typing.AnyStr], tag="box"):
        def step(self, batch):
            return batch

    assert (Box.tag, Box[str]().step(2)) == ("box", 20)


def test_behaviour_does_not_depend_on_what_was_instantiated_before():
    def run(parent_first):
        seen = []

        class Parent(CallbackMixin):
            callbacks = [("post-init", lambda self: seen.append(type(self).__name__))]

        class Sized:
            def __init__(self, size):
                seen.append(size)

        if parent_first:
            Parent()
            seen.clear()

        class Child(Parent, Sized):
            def pre_init_callback(self, size):
                return size + 1

        Child(1)
        return seen

    assert run(parent_first=True) == run(parent_first=False) == [2, "Child"]
