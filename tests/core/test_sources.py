"""Where callbacks come from, and their order."""

import functools
import linecache
import operator
import threading

import pytest

from callback_trainer import (
    CallbackError,
    CallbackMixin,
    add_global_callback,
    callback_wrapper,
    priority,
)


class Base(CallbackMixin):
    @callback_wrapper
    def step(self, text=""):
        return text


def pre(letter):
    return "pre-step", lambda self, text: text + letter


def post(letter):
    return "post-step", lambda self, result: result + letter


class Suffix:
    def __init__(self, letter="o"):
        self.letter = letter

    def pre_step_callback(self, owner, text):
        return text + self.letter


def test_lists_then_methods_then_the_instance():
    class Parent(Base):
        callbacks = [pre("a"), post("A")]

    class Child(Parent):
        callbacks = [pre("b"), post("B")]

        def pre_step_callback(self, text):
            return text + "c"

        def post_step_callback(self, result):
            return result + "C"

    child = Child()
    child.add_callback(*pre("d"))
    child.callbacks.append(post("D"))
    assert (child.step(), Child().step(), Parent().step()) == ("abcdABCD", "abcABC", "aA")


def test_an_entry_that_several_classes_list_counts_once():
    shared, suffix = pre("a"), Suffix()

    class Left(Base):
        callbacks = [shared, suffix, Suffix]

    class Plain:
        callbacks = [("pre_step", shared[1]), pre("p")]

    class Both(Plain, Left):
        callbacks = [*Left.callbacks, pre("z")]

    assert Both().step() == "aoopz"


def test_appending_to_a_class_reaches_only_its_later_instances():
    class Child(Base):
        pass

    class Sibling(Base):
        pass

    earlier = Child()
    Child.callbacks.append(pre("a"))
    earlier.add_callback(*pre("b"))
    assert [x.step() for x in (earlier, Child(), Sibling(), Base())] == ["b", "a", "", ""]


def test_a_list_assigned_to_the_class_later_is_used():
    class Child(Base):
        pass

    Child.callbacks = [pre("a")]
    child = Child()
    child.callbacks.append(pre("b"))
    assert (child.step(), Child().step()) == ("ab", "a")


def test_methods_override_chain_and_switch_off():
    class Parent(Base):
        def pre_step_callback(self, text):
            return text + "p"

    class Replacing(Parent):
        def pre_step_callback(self, text):
            return text + "r"

    class Chaining(Parent):
        def pre_step_callback(self, text):
            return super().pre_step_callback(text) + "c"

    class Off(Parent):
        pre_step_callback = None

    assert [cls().step() for cls in (Replacing, Chaining, Off)] == ["r", "pc", ""]


def test_handles_remove_their_own_callback_only():
    thing, entry = Base(), pre("a")
    first = thing.add_callback(*entry)
    with thing.add_callback(*entry), thing.add_callback(Suffix()):
        assert thing.step() == "aao"
    assert thing.step() == "a"
    first.remove()
    first.remove()
    assert thing.step() == ""


def test_an_instance_can_remove_an_inherited_entry():
    entry = pre("a")

    class Child(Base):
        callbacks = [entry, Suffix]

    child = Child()
    assert child.callbacks == [entry, Suffix]
    child.callbacks.remove(entry)
    assert child.step() == "o"
    child.callbacks.remove(child.get_callback(Suffix))
    assert (child.step(), Child().step()) == ("", "ao")
    with pytest.raises(CallbackError, match="not among"):
        child.callbacks.remove(entry)


@pytest.mark.parametrize(
    "edit",
    [
        lambda x: x.callbacks.extend([pre("b")]),
        lambda x: x.callbacks.insert(0, pre("b")),
        lambda x: x.callbacks.pop(),
        lambda x: x.callbacks.clear(),
        lambda x: x.callbacks.reverse(),
        lambda x: x.callbacks.sort(),
        lambda x: operator.setitem(x.callbacks, 0, pre("b")),
        lambda x: operator.delitem(x.callbacks, 0),
        lambda x: operator.iadd(x.callbacks, [pre("b")]),
        lambda x: setattr(x, "callbacks", []),
        lambda x: delattr(x, "callbacks"),
    ],
)
def test_any_other_edit_raises(edit):
    thing = Base()
    thing.callbacks.append(pre("a"))
    with pytest.raises(CallbackError, match="add_callback"):
        edit(thing)
    assert thing.step() == "a"


def test_any_callable_will_do():
    def add(letter, owner, text):
        return text + letter

    def keyword(owner, text, letter):
        return text + letter

    class Callable:
        def __call__(self, owner, text):
            return text + "d"

    class Child(Base):
        callbacks = [
            ("pre-step", functools.partial(add, "a")),
            ("pre-step", functools.partial(keyword, letter="b")),
            ("pre-step", Suffix("c").pre_step_callback),
            ("pre-step", Callable()),
        ]

    assert Child().step() == "abcd"


def test_objects_are_shared_and_classes_are_made_per_owner():
    given = Suffix()

    class WithObject(Base):
        callbacks = [given]

    class WithClass(Base):
        callbacks = [Suffix]

    assert WithObject().get_callback(Suffix) is given
    assert WithClass().get_callback(Suffix) is not WithClass().get_callback(Suffix)
    with pytest.raises(CallbackError, match="no Suffix"):
        Base().get_callback(Suffix)


def test_the_arguments_priority_beats_the_decorators_and_ties_keep_their_order():
    class Child(Base):
        callbacks = [pre("a"), post("A")]

        @priority(-1)
        def pre_step_callback(self, text):
            return text + "m"

    child = Child()
    child.add_callback("pre-step", priority(-5)(pre("z")[1]), priority=1)
    child.add_callback(Suffix("f"), priority=-2)
    child.add_callback(*pre("b"))
    child.add_callback(*post("F"), priority=-1)
    assert child.step() == "fmabzFA"


def test_the_first_around_callback_is_outermost_and_inside_pre_and_post():
    seen = []

    def around(name):
        def callback(self):
            seen.append(f"<{name}")
            yield
            seen.append(f"{name}>")

        return "around-step", callback

    class Child(Base):
        callbacks = [
            ("post-step", lambda self: seen.append("post")),
            around("a"),
            around("b"),
            ("pre-step", lambda self: seen.append("pre")),
        ]

    Child().step()
    assert seen == ["pre", "<a", "<b", "b>", "a>", "post"]


def test_global_callbacks_enclose_all_others_on_old_and_new_instances():
    class Child(Base):
        callbacks = [
            ("pre-step", priority(-9)(pre("a")[1])),
            ("post-step", priority(9)(post("A")[1])),
        ]

    old = Child()
    with add_global_callback(*pre("g"), on=Child), add_global_callback(*post("G")):
        assert [old.step(), Child().step(), Base().step()] == ["gaAG", "gaAG", "G"]
    assert old.step() == "aA"


def test_a_global_callback_passes_over_classes_without_its_event_or_parameters():
    class OtherNames(CallbackMixin):
        @callback_wrapper
        def step(self, number):
            return number

    with add_global_callback(*pre("g")):
        CallbackMixin()
        assert (OtherNames().step(1), Base().step()) == (1, "g")


def test_a_misspelt_global_event_is_loud():
    with pytest.raises(CallbackError, match="starts with pre-"):
        add_global_callback("step", lambda self: None)
    with pytest.raises(CallbackError, match="'post-step'"):
        add_global_callback("post-setp", lambda self: None)
    add_global_callback("post-defined-later", lambda self: None).remove()


def test_changes_during_a_call_count_from_the_next():
    thing = Base()
    late = thing.add_callback(*post("x"))

    def change(self):
        late.remove()
        self.add_callback(*post("y"))
        handle.remove()

    handle = thing.add_callback("pre-step", change)
    assert [thing.step(), thing.step()] == ["x", "y"]


def test_hundreds_of_callbacks_keep_their_order_and_need_little_new_code():
    def around(self):
        yield

    thing, files = Base(), len(linecache.cache)
    handles = [thing.add_callback(*pre(f"{n} "), priority=-n) for n in range(500)]
    for _ in range(1500):  # more than Python allows calls to nest
        thing.add_callback("around-step", around)
    for handle in handles[::2]:
        handle.remove()
    assert thing.step().split() == [str(n) for n in range(499, 0, -2)]
    assert len(linecache.cache) - files < 50


def test_threads_lose_no_addition_and_see_whole_calls():
    thing, results = Base(), []

    def work():
        for _ in range(10):
            thing.add_callback(*pre("a"))
            results.append(thing.step())

    threads = [threading.Thread(target=work) for _ in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert thing.step() == "a" * 40
    assert len(results) == 40
