"""The base of all config models, and field types that they share."""

import typing
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    PrivateAttr,
    SerializationInfo,
    ValidationInfo,
    model_serializer,
    model_validator,
)
from pydantic_core import PydanticCustomError

from ..core.errors import shortened, suggest
from .credentials import hidden_places, hide, remember
from .environment import References
from .run_files import refuse_url

_UNHIDDEN = object()
"""The context of a dump whose caller hides the secrets itself."""


class Settings(BaseModel):
    """The base of all config models. It rejects unknown keys, also on assignment.

    A value may come from the environment, as `${env:NAME}`. Attributes give secrets as they are,
    while `model_dump` and `repr` hide them.
    """

    # The input is hidden, since pydantic would show a whole recipe, with any credentials.
    model_config = ConfigDict(
        extra="forbid", validate_assignment=True, protected_namespaces=(), hide_input_in_errors=True
    )
    _references: References = PrivateAttr(default_factory=References)

    @model_validator(mode="before")
    @classmethod
    def _refuse_strange_keys(cls, values: Any) -> Any:
        for key, value in values.items() if isinstance(values, Mapping) else ():
            cls._check_key(key)
            # pydantic would take true for 1.
            if isinstance(value, bool) and cls.types_of(key) <= {int, float, type(None)}:
                raise ValueError(f"{key} takes a number, not {str(value).lower()}.")
        return values

    @model_validator(mode="wrap")
    @classmethod
    def _take_in_secrets(cls, values: Any, validate: Callable[[Any], Any]) -> Any:
        references = References()
        if isinstance(values, Mapping):  # and not the model itself, as on assignment
            values = {key: references.resolve(key, value) for key, value in values.items()}
            remember(values)  # first, since a message about a wrong value may quote it
        settings = validate(values)
        remember(settings)
        if places := hidden_places(settings):
            raise _lacks_hidden_values(places)
        if references:
            settings._references = references
        return settings

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and not hasattr(type(self), name):
            self._check_key(name)
            value = self._references.resolve(name, value)
        super().__setattr__(name, value)

    @model_serializer(mode="wrap")
    def _hide_secrets(self, serialize: Callable[[Any], Any], info: SerializationInfo) -> Any:
        values = serialize(self)
        return values if info.context is _UNHIDDEN else self._shown(values)

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        yield from self._shown(dict(super().__repr_args__())).items()

    def _shown(self, values: dict[Any, Any]) -> dict[Any, Any]:
        return self._references.restore(hide(values), only_secrets=True)

    def dump_for_recipe(self, **options: Any) -> dict[str, Any]:
        """Like `model_dump`, but what came from the environment is a reference again."""
        values = self.model_dump(context=_UNHIDDEN, **options)
        return dict(hide(self._references.restore(values)))

    @classmethod
    def _check_key(cls, key: Any) -> None:
        if key not in cls.model_fields:
            advice = suggest(str(key), cls.model_fields)
            context = {"key": str(key), "shown": repr(shortened(str(key))), "advice": advice}
            raise PydanticCustomError("unknown_key", "Unknown key {shown}. {advice}", context)

    @classmethod
    def types_of(cls, key: str) -> set[Any]:
        """The plain types that a key accepts."""

        def leaves(annotation: Any) -> set[Any]:
            origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
            if origin is Annotated:
                return leaves(parts[0])
            is_union = getattr(origin, "__name__", "") in ("Union", "UnionType")
            return set().union(*map(leaves, parts)) if is_union else {origin or annotation}

        return leaves(cls.model_fields[key].annotation)


def _lacks_hidden_values(places: list[str]) -> PydanticCustomError:
    message = (
        f"{', '.join(places)}: a secret was hidden here when this was written. Give it again: "
        f"write ${{env:NAME}} in its place and set that variable, or pass {places[0]}=VALUE."
    )
    context = {"key": places[0].partition(".")[0], "message": message}
    return PydanticCustomError("value_error", "{message}", context)


def recipe_folder(info: ValidationInfo) -> Path:
    """The folder of the recipe that set this key, else the working directory."""
    return Path((info.context or {}).get(info.field_name, "."))


def _find_input(path: Path, info: ValidationInfo) -> Path:
    path = path.expanduser()
    beside_recipe = recipe_folder(info) / path
    return (beside_recipe if beside_recipe.exists() else path).absolute()


InputPath = Annotated[Path, AfterValidator(_find_input)]
"""A file to read: looked for beside the recipe, then in the working directory."""


def local_path(path: Path) -> Path:
    refuse_url(path)
    return path.expanduser()


LocalPath = Annotated[Path, AfterValidator(local_path)]
"""A place on a file system, and not a URL."""


def as_list(value: Any) -> list[Any]:
    """For a key that takes one item or several."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
