"""Writing a trainer's recipe."""

import json
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from ...checkpoint.errors import writing
from ...config.hooks import hook_path
from ...config.imports import import_path_of
from ...config.registry import BUILT_IN_TRAINERS
from ...config.run_files import CONFIG, replace_text
from ...config.yaml_files import format_yaml
from ..checkpointer.settings import built_in_spec
from ..stages import Stages
from .hooks import SaveHooks, StepHooks


def dump_recipe(trainer: Stages, path: Path | None) -> str:
    parts, config = trainer._loop_parts, trainer._loop_parts.config
    # Python's values first: JSON has no infinity, which max_grad_norm may be.
    plain = config.dump_for_recipe(exclude={"hooks"})
    plain["hooks"] = config.hooks.model_dump(mode="json")
    values = {"trainer": _name_of(type(trainer))} | to_jsonable_python(plain, fallback=repr)
    in_code = [name for name, part in parts.arguments._asdict().items() if part is not None]
    in_code += [key for key, hooks in config.hooks if not all(map(hook_path, hooks))]
    for registration in trainer._callback_plan.registrations:
        entry = registration.entry
        accounted_for = registration.listed_by or isinstance(entry, StepHooks | SaveHooks)
        if not accounted_for and not any(
            entry is other for other in parts.blueprint.callbacks_of_recipe
        ):
            if spec := built_in_spec(registration.given):
                values["callbacks"].append(spec)
            else:
                in_code.append(registration.callbacks[0].name)
    header = f"# Given in code, so not in this recipe: {', '.join(in_code)}.\n" if in_code else ""
    if path is not None and path.absolute() == parts.run_folder / CONFIG:
        header += "# Run from here, this recipe goes on with the run in this folder.\n"
        del values["output_dir"]
        values["resume"] = values["resume"] and "auto"
    text = header + format_yaml(values)
    if path is not None and parts.ranks.is_main:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            as_json = path.suffix.lower() == ".json"
            replace_text(path, json.dumps(values, indent=2) if as_json else text)
    return text


def _name_of(cls: Any) -> str:
    names = (cls.name,) if isinstance(cls.name, str) else cls.name or ()
    if names and BUILT_IN_TRAINERS.get(names[0]) == f"{cls.__module__}:{cls.__qualname__}":
        return str(names[0])
    # A path works in a new process too, where nothing has registered the name.
    return import_path_of(cls) or str(names[0] if names else cls.__name__)
