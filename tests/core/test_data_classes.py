"""pydantic models, attrs classes, and frozen or slotted dataclasses."""

import copy
import dataclasses
import gc
import inspect
import pickle
import weakref
from typing import Any, ClassVar

import attrs
import pydantic
import pytest

from callback_trainer import CallbackError, CallbackMixin, callback_wrapper


class Counter:
    calls = 0

    def pre_init_callback(self, owner):
        self.calls += 100

    def pre_apply_callback(self, owner):
        self.calls += 1


class Base(CallbackMixin):
    callbacks = [Counter, ("post-apply", lambda self, result: result * 10)]

    @callback_wrapper
    def apply(self, x):
        return x * self.factor

    def add_factor(self, result):
        return result + self.factor


class Override:
    def apply(self, x):
        return x * self.factor


@dataclasses.dataclass(frozen=True)
class Frozen(Base):
    factor: int = 2


@dataclasses.dataclass(slots=True)
class Slotted(Override, Base):
    factor: int = 2


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenAndSlotted(Base):
    factor: int = 2

    def apply(self, x):
        return super().apply(x)


@attrs.define
class Defined(Base):
    factor: int = 2

    def apply(self, x):
        return super().apply(x)


@attrs.frozen
class FrozenAttrs(Override, Base):
    factor: int = 2


class Model(Base, pydantic.BaseModel):
    factor: int = 2


class ModelFirst(pydantic.BaseModel, Base, frozen=True, extra="forbid"):
    factor: int = 2
    _note: str = "private"


class Validating(pydantic.BaseModel, Base, validate_assignment=True, extra="allow"):
    factor: int = 2


@pydantic.dataclasses.dataclass(config={"validate_assignment": True})
class Checked(Base):
    factor: int = 2


class OwnState(Base):
    def __init__(self, factor):
        self.factor = factor

    def __getstate__(self):
        return [self.factor]

    def __setstate__(self, state):
        (self.factor,) = state

    def __eq__(self, other):
        return self.factor == other.factor


MODELS = [Model, ModelFirst, Validating]
CLASSES = [Frozen, Slotted, FrozenAndSlotted, Defined, FrozenAttrs, Checked, OwnState, *MODELS]
CLONES = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "oldest pickle": lambda x: pickle.loads(pickle.dumps(x, 0)),
}


def add_one(self, x):
    return x + 1


class Holder:
    def __init__(self, owner):
        self.owner = owner

    def post_apply_callback(self, owner, result):
        return result + self.owner.factor


@pytest.mark.parametrize("clone", CLONES)
@pytest.mark.parametrize("cls", CLASSES)
def test_callbacks_fire_and_survive_a_copy(cls, clone):
    thing = cls(factor=3)
    thing.add_callback("pre-apply", add_one)
    assert thing.apply(1) == 60
    other = CLONES[clone](thing)
    assert other == thing == cls(factor=3)
    assert other.apply(1) == 60
    assert other.get_callback(Counter).calls == 102
    assert thing.get_callback(Counter).calls == (102 if clone == "copy" else 101)
    other.add_callback("pre-apply", add_one)
    assert (thing.apply(1), other.apply(1)) == (60, 90)


@pytest.mark.slow
@pytest.mark.parametrize("cls", CLASSES)
def test_a_callback_may_refer_back_to_its_owner(cls):
    thing = cls(factor=3)
    thing.add_callback(Holder(thing))
    other = pickle.loads(pickle.dumps(thing))
    assert other.get_callback(Holder).owner is other
    assert other.apply(1) == 33
    reference = weakref.ref(thing)
    del thing
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("cls", MODELS)
def test_a_model_shows_only_its_fields_and_fires_however_it_was_made(cls):
    made = [
        cls(factor=3),
        cls.model_validate({"factor": "3"}),
        cls.model_validate_json('{"factor": 3}'),
        cls.model_construct(factor=3),
        cls().model_copy(update={"factor": 3}, deep=True),
        pydantic.TypeAdapter(list[cls]).validate_python([{"factor": 3}])[0],
    ]
    for model in made:
        assert model.apply(1) == 30
        assert model.model_dump() == dict(model) == {"factor": 3}
        assert pydantic.TypeAdapter(int | Frozen | cls).dump_json(model) == b'{"factor":3}'
        assert repr(model) == f"{cls.__name__}(factor=3)"
    assert [model.get_callback(Counter).calls for model in made[:3]] == [101] * 3
    assert list(cls.model_json_schema()["properties"]) == ["factor"]
    assert str(inspect.signature(cls)).startswith("(*, factor: int = 2")


def test_a_validated_assignment_keeps_the_callbacks():
    model = Validating()
    model.add_callback("pre-apply", add_one)
    model.factor, model.other = "3", 1
    assert (model.apply(1), model.model_dump()) == (60, {"factor": 3, "other": 1})
    checked = Checked()
    checked.add_callback("pre-apply", add_one)
    checked.factor = "3"
    assert checked.apply(1) == 60


def test_a_model_without_callbacks_on_init_is_validated_as_any_other():
    class Stage(CallbackMixin):
        @callback_wrapper
        def apply(self, x):
            return x

    Stage()

    class Reward(Stage, pydantic.BaseModel):
        callbacks: ClassVar[list[Any]] = [("pre-apply", add_one)]
        weight: int

        def model_post_init(self, context):
            self.add_callback("post-apply", lambda self, result: (result, context))

    assert Reward(weight=1).apply(1) == (2, None)
    assert Reward.model_validate({"weight": 1}, context="given").apply(1) == (2, "given")
    assert list(inspect.signature(Reward).parameters) == ["weight"]


def test_a_field_named_callbacks_is_refused():
    with pytest.warns(UserWarning, match="shadows"):

        class Wrong(Model):
            callbacks: list[Any] = [("pre-apply", add_one)]

    with pytest.raises(CallbackError, match="ClassVar"):
        Wrong()
