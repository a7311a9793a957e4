"""The base of all config models, and field types that they share."""

import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationInfo, model_validator
from pydantic_core import PydanticCustomError

from ..core.errors import shortened, suggest
from .run_files import refuse_url


class Settings(BaseModel):
    """Rejects unknown keys and suggests the closest, also on assignment."""

    # The input is hidden, since pydantic would show a whole recipe, with any credentials.
    model_config = ConfigDict(
        extra="forbid", validate_assignment=True, protected_namespaces=(), hide_input_in_errors=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_strange_keys(cls, values: Any) -> Any:
        for key, value in values.items() if isinstance(values, Mapping) else ():
            cls._check_key(key)
            # pydantic would take true for 1.
            if isinstance(value, bool) and cls.types_of(key) <= {int, float, type(None)}:
                raise ValueError(f"{key} takes a number, not {str(value).lower()}.")
        return values

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and not hasattr(type(self), name):
            self._check_key(name)
        super().__setattr__(name, value)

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
