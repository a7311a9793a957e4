"""Recipes: a trainer's name and its settings, in a file or a mapping."""

import inspect
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import SecretStr, ValidationError

from ..core.errors import suggest
from .credentials import HIDDEN, hide_in_urls
from .errors import ConfigError, explain
from .imports import anchored
from .registry import BUILT_IN_TRAINERS, find_trainer
from .run_files import CONFIG, RESULT
from .schema import TrainerConfig
from .yaml_files import parse_yaml, read_yaml

Config = TypeVar("Config", bound=TrainerConfig)
Source = str | os.PathLike[str] | Mapping[str, Any]
_BASE_TRAINER = "callback_trainer:Trainer"
_TEXT_TYPES = {str, Path, SecretStr, type(None)}


@dataclass
class Recipe:
    """A trainer's name and settings as they were written, with the line of each key for errors."""

    values: dict[str, Any]
    overrides: dict[str, str]
    path: Path | None
    lines: dict[str, int]

    @classmethod
    def read(cls, source: Source, overrides: Sequence[str] = ()) -> "Recipe":
        """`overrides` are `key=value` strings, as on the command line."""
        for text in overrides:
            if not text.partition("=")[0] or "=" not in text:
                raise ConfigError(
                    f"{hide_in_urls(text)!r} is no setting. Write key=value, without spaces."
                )
        pairs = dict(text.split("=", 1) for text in overrides)
        if isinstance(source, Mapping):
            return cls(dict(source), pairs, None, {})
        path = Path(source).expanduser()
        values, lines = read_yaml(path)
        if not isinstance(values, dict):
            found = "is empty" if values is None else f"holds a {type(values).__name__}"
            raise ConfigError(f"{path}, line 1: a recipe is `key: value` lines, but this {found}.")
        # A run's own recipe names no folder, so that it still fits when the run is moved.
        if path.name == CONFIG and path.with_name(RESULT).exists():
            values.setdefault("output_dir", path.parent)
        return cls(values, pairs, path, lines)

    def trainer_class(self, *, required: bool = True) -> Any:
        name = self.overrides.get("trainer", self.values.get("trainer"))
        if name is None and required:
            hint = [key for key in self.values if key not in TrainerConfig.model_fields]
            raise ConfigError(
                f"{self.path or 'The recipe'} has no `trainer` key. Set it to file.py:Class or one "
                f"of {', '.join(BUILT_IN_TRAINERS)}."
                + (f" {suggest('trainer', map(str, hint))}" if len(hint) == 1 else "")
            )
        try:
            found = name or _BASE_TRAINER
            if not isinstance(found, type):
                found = find_trainer(anchored(str(found), self._folder("trainer")))
            if not (isinstance(found, type) and issubclass(found, find_trainer(_BASE_TRAINER))):
                raise ConfigError(f"{name} is not a subclass of Trainer.")
        except ConfigError as error:
            raise ConfigError(f"{self._locate('trainer')}{error}") from None
        return found

    def config(self, cls: type[Config]) -> Config:
        values = dict(self.values)
        for dotted, text in self.overrides.items():
            key, *inner = dotted.split(".")
            key = key.replace("-", "_")
            is_text = key in cls.model_fields and cls.types_of(key) <= _TEXT_TYPES
            values[key] = _overridden(values.get(key), inner, text, dotted, is_text)
        values.pop("trainer", None)
        try:
            return cls.model_validate(values, context={key: self._folder(key) for key in values})
        except ValidationError as error:
            raise explain(error, self._locate) from None

    def _in_file(self, key: str) -> bool:
        return key in self.lines and key not in self.overrides

    def _folder(self, key: str) -> Path:
        return self.path.parent if self.path and self._in_file(key) else Path()

    def _locate(self, key: str) -> str:
        return f"{self.path}, line {self.lines[key]}: " if self._in_file(key) else ""


def _overridden(old: Any, names: list[str], text: str, dotted: str, is_text: bool) -> Any:
    """`old` with `text` as the value that `names` lead to. In a list, a name picks its entry."""
    if not names:
        was_hidden = isinstance(old, str) and HIDDEN in old  # a password need not be valid YAML
        return text if (is_text or was_hidden) and text != "null" else parse_yaml(text, dotted)[0]
    if isinstance(old, list):
        entries = [{entry: None} if isinstance(entry, str) else entry for entry in old]
        found = [n for n, entry in enumerate(entries) if _entry_named(entry, names[0])]
        if names[0].isdecimal() and int(names[0]) < len(old):
            found, names = [int(names[0])], names[1:]
        if len(found) != 1:
            raise ConfigError(
                f"{dotted}: that list has {len(found)} entries named {names[0]}. Name one by its "
                "place, counted from 0, or give the whole list."
            )
        changed = _overridden(entries[found[0]], names, text, dotted, is_text)
        return [*old[: found[0]], changed, *old[found[0] + 1 :]]
    outer = old if isinstance(old, dict) else {}
    name = _entry_named(outer, names[0]) or names[0].replace("-", "_")
    return outer | {name: _overridden(outer.get(name), names[1:], text, dotted, is_text)}


def _entry_named(entry: Any, name: str) -> Any:
    """The key of a mapping that is `name`, or an import path that ends in it."""
    keys = entry if isinstance(entry, dict) else ()
    return next((key for key in keys if re.split("[:.]", str(key))[-1] == name), None)


def config_class_of(trainer_class: type) -> type[TrainerConfig]:
    """The class with which a trainer annotates its `config` attribute."""
    owner = next(cls for cls in trainer_class.__mro__ if "config" in inspect.get_annotations(cls))
    found = inspect.get_annotations(owner)["config"]
    if isinstance(found, str):
        found = getattr(sys.modules.get(owner.__module__), found, found)
    if not (isinstance(found, type) and issubclass(found, TrainerConfig)):
        raise ConfigError(
            f"{owner.__name__} annotates `config` with {found!r}. Use a subclass of TrainerConfig "
            "that is defined at the top level of the module."
        )
    return found


def build_trainer(recipe: Source, overrides: Sequence[str] = (), **parts: Any) -> Any:
    """Build the trainer that a recipe describes.

    `overrides` are `key=value` strings. `parts`, such as `model`, go to the constructor.
    """
    parsed = Recipe.read(recipe, overrides)
    cls = parsed.trainer_class(required="model" not in parts)
    return cls(parsed.config(config_class_of(cls)), **parts)
