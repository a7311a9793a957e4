"""A trainer's settings as checkpoints record them."""

import dataclasses
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from ...config.credentials import hide
from ...config.imports import import_path_of
from ...config.registry import BUILT_IN_CALLBACKS
from ...config.schema import TrainerConfig
from ...optimization.optimizers import Optimizers
from .user_state import StateOwner

_ONLY_WATCHING = {"GenerateSamples", "Mirror", "PrecisionChecker", "Profile", "TimeLimit", "Track"}


def stored_settings(config: TrainerConfig) -> dict[str, Any]:
    return config.model_dump(mode="json", exclude={"output_dir", "resume"}, fallback=repr)


def settings_that_matter(
    trainer: StateOwner, config: TrainerConfig, optimizers: Optimizers, processes: int
) -> dict[str, Any]:
    """Those that bear on a run's result, in the config or in code. A path may have been moved."""
    neutral = config.neutral_keys | {key for key, value in config if isinstance(value, Path)}
    if not (config.metric_for_best or optimizers.plateau_schedulers()):
        neutral |= {"eval_every", "eval_delay"}
    values = config.model_dump(mode="json", exclude=set(neutral), fallback=_class_name)
    specs = (built_in_spec(each.given) for each in trainer._callback_plan.registrations)
    found = values | {
        "trainer": type(trainer).__name__,
        "processes": processes,
        "list of callbacks": [spec for spec in specs if spec and _ONLY_WATCHING.isdisjoint(spec)],
        **optimizers.settings(),
    }
    return dict(hide(found))


def built_in_spec(callback: Any) -> dict[str, Any] | None:
    """A built-in callback as a recipe names it, with its arguments."""
    name = type(callback).__name__
    built_in = BUILT_IN_CALLBACKS.get(name, "") == import_path_of(type(callback))
    if not (built_in and dataclasses.is_dataclass(callback)):
        return None
    fields = (field.name for field in dataclasses.fields(callback) if field.init)
    arguments = {key: getattr(callback, key) for key in fields}
    return {name: to_jsonable_python(arguments, fallback=repr)}


def _class_name(value: Any) -> str:
    """An object's repr may hold its address."""
    return getattr(value, "__name__", type(value).__name__)
