"""Which methods have events, and that one call fires them once."""

import abc
import dataclasses
import functools

import pytest

from callback_trainer import CallbackError, CallbackMixin, callback_wrapper


class Scaler(CallbackMixin):
    @callback_wrapper("step")
    def step(self, batch):
        return batch + 1


class Tenfold(Scaler):
    callbacks = [("post-step", lambda self, result: result * 10)]


def passing_on(function):
    @functools.wraps(function)
    def decorated(*args, **kwargs):
        return function(*args, **kwargs)

    return decorated


def test_pre_rewrites_the_argument_and_post_the_result():
    class Doubling(Tenfold):
        def pre_step_callback(self, batch):
            return batch * 2

    assert Doubling().step(3) == 70


def test_bare_decorator_uses_the_method_name_and_dashes_equal_underscores():
    class Thing(CallbackMixin):
        callbacks = [("pre_make-batch", lambda self, n: n + 1)]

        @callback_wrapper
        def make_batch(self, n):
            return n

        def post_make_batch_callback(self, result):
            return result * 2

    assert Thing().make_batch(1) == 4


def test_a_name_may_hold_pre_or_post():
    class Thing(CallbackMixin):
        callbacks = [("post-prepare", lambda self, result: result + "!")]

        @callback_wrapper("prepare")
        def prepare(self):
            return "a"

        @callback_wrapper("post-process")
        def finish(self, text):
            return text

        def pre_post_process_callback(self, text):
            return text + "?"

    assert (Thing().prepare(), Thing().finish("b")) == ("a!", "b?")


@pytest.mark.parametrize("decorate", [lambda f: f, passing_on, callback_wrapper("step")])
def test_a_super_chain_fires_once(decorate):
    class Child(Tenfold):
        @decorate
        def step(self, batch):
            return super().step(batch) + 1

    class Grandchild(Child):
        @decorate
        def step(self, batch):
            return super().step(batch) + 1

    assert (Grandchild().step(0), Child().step(0), Tenfold().step(0)) == (30, 20, 10)


def test_a_decorator_above_the_declaration_keeps_the_events():
    class Thing(CallbackMixin):
        @passing_on
        @callback_wrapper
        def step(self, batch):
            return batch

        def pre_step_callback(self, batch):
            return batch * 2

    assert Thing().step(batch=2) == 4


def test_a_decorator_that_changes_the_signature_is_called_as_it_wants():
    def with_bonus(function):
        @functools.wraps(function)
        def decorated(self, batch):
            return function(self, batch, 5)

        return decorated

    class Child(Tenfold):
        @with_bonus
        def step(self, batch, bonus):
            return batch + bonus

    assert Child().step(1) == 60


def test_an_override_may_be_a_descriptor():
    class Child(Tenfold):
        def add(self, batch, amount):
            return batch + amount

        step = functools.partialmethod(add, amount=3)

    assert Child().step(1) == 40


def test_an_override_from_a_plain_mixin_fires_and_the_mixin_is_untouched():
    class Plain:
        def step(self, batch):
            return -batch

    original = Plain.step

    class Mixed(Plain, Tenfold):
        def pre_step_callback(self, batch):
            return batch + 1

    assert Mixed().step(1) == -20
    assert Plain.step is original


def test_wrapping_leaves_the_choice_of_method_to_the_mro():
    class Plain:
        def step(self, batch):
            return 1

    class Mixed(Plain, Tenfold):
        pass

    class Better(Plain):
        def step(self, batch, extra=2):
            return extra

    class Diamond(Mixed, Better):
        def pre_step_callback(self, extra):
            return extra + 1

    assert (Mixed().step(0), Diamond().step(0), Diamond().step(0, extra=4)) == (10, 30, 50)


def test_a_method_replaced_after_class_creation_fires():
    class Child(Tenfold):
        pass

    Child.step = lambda self, batch: 7
    assert Child().step(0) == 70


@pytest.mark.parametrize("frozen", [False, True])
def test_dataclass_init_has_events(frozen):
    seen = []

    @dataclasses.dataclass(frozen=frozen)
    class Point(Scaler):
        x: int
        y: int = 2

        def pre_init_callback(self, y):
            return y * 10

        def post_init_callback(self):
            seen.append((self.x, self.y))

    Scaler()
    Point(1).add_callback("pre-step", lambda self: None)
    assert seen == [(1, 20)]


def test_post_init_fires_once_and_sees_the_whole_object():
    seen = []

    class Base(CallbackMixin):
        callbacks = [("post-init", lambda self: seen.append((self.a, self.b)))]

        def __init__(self):
            self.a = 1

    class Child(Base):
        def __init__(self):
            super().__init__()
            self.b = 2

    Child()
    assert seen == [(1, 2)]


def test_init_fires_without_an_init_of_ones_own_and_still_refuses_arguments():
    seen = []

    class Empty(CallbackMixin):
        callbacks = [("pre-init", lambda self: seen.append("pre"))]

    Empty()
    assert seen == ["pre"]
    with pytest.raises(TypeError):
        Empty(1)


def test_a_post_init_callback_added_by_init_fires():
    class Thing(CallbackMixin):
        def __init__(self, size):
            self.add_callback("post-init", lambda self, result, size: setattr(self, "seen", size))

    assert Thing(4).seen == 4


@pytest.mark.parametrize("order", [1, -1])
def test_abstractmethod_works_above_and_below(order):
    inner, outer = [abc.abstractmethod, callback_wrapper("step")][::order]

    class Abstract(CallbackMixin, abc.ABC):
        callbacks = [("post-step", lambda self, result: result + 1)]
        step = outer(inner(lambda self: None))

    class Concrete(Abstract):
        def step(self):
            return 1

    with pytest.raises(TypeError, match="abstract"):
        Abstract()
    assert Concrete().step() == 2


def test_recursion_fires_again():
    seen = []

    class Countdown(Scaler):
        def step(self, batch):
            return self.step(batch - 1) if batch else 0

        def pre_step_callback(self, batch):
            seen.append(batch)

    Countdown().step(2)
    assert seen == [2, 1, 0]


def test_a_variadic_override_offers_its_ancestors_names_and_gets_the_call_as_made():
    class Base(CallbackMixin):
        @callback_wrapper
        def step(self, batch, scale=2):
            return batch * scale

    class Child(Base):
        def step(self, *args, **kwargs):
            self.call = (args, dict(kwargs))
            kwargs.pop("note", None)
            return super().step(*args, **kwargs)

        def pre_step_callback(self, batch, scale):
            return batch + scale, None

    child = Child()
    assert (child.step(1), child.call) == (6, ((3,), {}))
    assert (child.step(batch=1, note="x"), child.call) == (6, ((), {"batch": 3, "note": "x"}))
    assert child.step(1, 3) == 12


def test_a_renamed_parameter_keeps_its_old_name_by_position():
    class Child(Scaler):
        callbacks = [
            ("pre-step", lambda self, batch: batch + 1),
            ("pre-step", lambda self, x: x * 2),
        ]

        def step(self, x):
            return x

    assert Child().step(x=1) == 4


def test_init_does_not_keep_old_names():
    class Base(CallbackMixin):
        def __init__(self, size):
            pass

        def pre_init_callback(self, size):
            return size + 1

    class Child(Base):
        def __init__(self, name):
            super().__init__(1)

    with pytest.raises(CallbackError, match="'size'"):
        Child("a")


def test_the_decorator_without_the_mixin_says_so():
    class Forgetful:
        @callback_wrapper
        def step(self):
            pass

    with pytest.raises(CallbackError, match="must inherit from CallbackMixin"):
        Forgetful().step()
