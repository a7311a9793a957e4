"""The command `callbacks`: what fires in a recipe, a class's stages, or a callback to paste."""

import argparse
from pathlib import Path
from typing import Any

from ..config.errors import ConfigError
from ..config.recipes import Recipe, build_trainer
from ..config.registry import find_trainer
from ..core.mixin import CallbackMixin
from ..core.stage import stages_of
from ..core.table import format_table
from .stubs import callback_stub, named_arguments


def show_callbacks(arguments: argparse.Namespace) -> None:
    target, overrides = arguments.recipe, arguments.overrides
    is_recipe = target.endswith((".yaml", ".yml", ".json")) or Path(target).is_file()
    if not is_recipe or target.endswith(".py"):
        cls = _class_named(target, overrides)
        print(callback_stub(cls, arguments.stub) if arguments.stub else _stages(cls))
    elif arguments.stub:
        print(callback_stub(Recipe.read(target, overrides).trainer_class(), arguments.stub))
    else:
        print(build_trainer(target, overrides).describe_callbacks())


def _class_named(name: str, overrides: list[str]) -> Any:
    if overrides:
        raise ConfigError(
            f"Only a recipe takes settings such as {overrides[0]}. To print a callback, write "
            "--stub EVENT."
        )
    cls = find_trainer(name)  # which also takes the import path of anything else
    if not (isinstance(cls, type) and issubclass(cls, CallbackMixin)):
        raise ConfigError(f"{name} is no subclass of CallbackMixin, so it has no events.")
    return cls


def _stages(cls: type) -> str:
    rows = [(s.name, f"{s.method}({', '.join(named_arguments(s))})") for s in stages_of(cls)]
    return (
        f"{format_table(('stage', 'method'), rows)}\n\nEach stage has the events pre-, around- and "
        f"post-. Add --stub pre-{rows[-1][0]} for a callback to paste."
    )
