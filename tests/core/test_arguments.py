"""What a callback gets, what its return value does, and Skip."""

import pytest

from callback_trainer import SET_NONE, CallbackError, CallbackMixin, Skip, callback_wrapper


class Echo(CallbackMixin):
    ran = 0

    @callback_wrapper
    def call(self, a, /, b=2, *args, c=3, **kwargs):
        self.ran += 1
        if isinstance(a, BaseException):
            raise a
        return a, b, args, c, kwargs


def echo(*entries):
    thing = Echo()
    for event, function in entries:
        thing.add_callback(f"{event}-call", function)
    return thing


def test_names_come_in_any_order_with_defaults_filled_in():
    thing = echo(("pre", lambda me, c, a: (c * 10, a + 1)))
    assert thing.call(1) == (2, 2, (), 30, {})
    assert thing.call(1, 5, 6, 7, c=4, d=8) == (2, 5, (6, 7), 40, {"d": 8})


def test_a_default_that_the_method_lacks_is_kept():
    assert echo(("pre", lambda self, factor=5, b=0: b * factor)).call(1, b=3)[1] == 15
    assert echo(("pre", lambda self, factor=5, b=0, /: b * factor)).call(1)[1] == 10


def test_a_callbacks_kwargs_reads_the_other_arguments():
    seen = []

    def read(self, b, **others):
        seen.append(dict(others))
        others["c"] = "not passed on"

    assert echo(("pre", read)).call(1, d=4, self_=5)[3] == 3
    assert seen == [{"a": 1, "c": 3, "d": 4, "self_": 5}]


def test_post_sees_rewritten_arguments_and_owner_alone_only_observes():
    thing = echo(
        ("pre", lambda self, b: b + 1),
        ("post", lambda self, result, b: f"b={b}"),
        ("post", lambda self: "ignored"),
    )
    assert thing.call(0) == "b=3"


def test_none_changes_nothing():
    thing = echo(
        ("pre", lambda self, a: None),
        ("pre", lambda self, a, b: None),
        ("pre", lambda self, a, b: (None, 9)),
        ("post", lambda self, result: None),
    )
    assert thing.call(1) == (1, 9, (), 3, {})


@pytest.mark.parametrize("falsy", [0, [], "", False, ()])
def test_falsy_values_replace(falsy):
    assert echo(("pre", lambda self, a: falsy)).call(1)[0] is falsy
    assert echo(("post", lambda self, result: falsy)).call(1) is falsy


def test_set_none_sets_none():
    assert echo(("pre", lambda self, a: SET_NONE)).call(1)[0] is None
    assert echo(("pre", lambda self, a, b: (5, SET_NONE))).call(1)[:2] == (5, None)
    assert echo(("post", lambda self, result: SET_NONE)).call(1) is None


def test_one_name_takes_a_tuple_whole_whatever_the_annotation():
    def pair(self, a) -> tuple[int, int]:
        return a, a

    assert echo(("pre", pair)).call(1)[:2] == ((1, 1), 2)


@pytest.mark.parametrize(
    "callback",
    [lambda self, a, b: [1, 2], lambda self, a, b: (1,), lambda self, a, b: 1, lambda self: 1],
)
def test_a_return_of_the_wrong_shape_raises(callback):
    with pytest.raises(CallbackError, match=r"test_arguments.py:\d+.*Return"):
        echo(("pre", callback)).call(1)


def test_around_sees_the_rewritten_argument_and_the_exception():
    seen = []

    def around(self, b):
        try:
            yield
        except KeyError as error:
            seen.append((b, error))
            raise

    error = KeyError("x")
    with pytest.raises(KeyError) as caught:
        echo(("around", around), ("pre", lambda self, b: 7)).call(error)
    assert seen == [(7, error)]
    assert caught.value is error
    assert not hasattr(error, "__notes__")


def swallowing(self):
    try:  # noqa: SIM105
        yield
    except KeyError:
        pass


def twice(self):
    yield
    yield


def never(self):
    return
    yield


def plain(self):
    yield


@pytest.mark.parametrize(
    ("around", "argument", "message"),
    [(swallowing, KeyError(), "swallowed"), (twice, 1, "twice"), (never, 1, "without `yield`")],
)
def test_around_misuse_raises(around, argument, message):
    with pytest.raises(CallbackError, match=message):
        echo(("around", around)).call(argument)


def test_stop_iteration_passes_through_an_around_callback():
    with pytest.raises(StopIteration):
        echo(("around", plain)).call(StopIteration())


def skip(self):
    raise Skip("skipped")


def skip_around(self):
    raise Skip("skipped")
    yield


@pytest.mark.parametrize("skipper", [("pre", skip), ("around", skip_around)])
def test_skip_ends_the_call(skipper):
    seen = []
    thing = echo(skipper, ("post", lambda self: seen.append("post")))
    if skipper[0] == "pre":
        thing.add_callback("pre-call", lambda self: seen.append("later pre"))
    assert (thing.call(1), thing.ran, seen) == ("skipped", 0, [])
    assert Skip().result is None


def test_an_enclosing_around_callback_finishes_after_a_skip():
    seen = []

    def outer(self):
        yield
        seen.append("finished")

    assert echo(("around", outer), ("around", skip_around)).call(1) == "skipped"
    assert seen == ["finished"]


def test_skip_is_how_an_around_callback_recovers():
    def recover(self):
        try:
            yield
        except KeyError:
            raise Skip("recovered") from None

    assert (
        echo(("around", recover), ("post", lambda self, result: 1)).call(KeyError()) == "recovered"
    )


@pytest.mark.parametrize("inner", [[], [("around", plain)], [("pre", lambda self: None)]])
def test_skip_from_a_body_cancels_no_enclosing_event(inner):
    outer = echo(("pre", lambda self: echo(*inner).call(Skip())))
    with pytest.raises(CallbackError, match="Skip was raised in the body of call"):
        outer.call(1)


def test_skip_from_a_post_callback_is_an_error():
    with pytest.raises(CallbackError, match="Skip was raised in Echo's post-call"):
        echo(("post", skip)).call(1)
