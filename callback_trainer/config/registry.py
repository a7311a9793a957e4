"""Trainers and built-in callbacks by name."""

import sys
from typing import Any

from ..core.errors import suggest
from .errors import ConfigError
from .imports import import_object

# Import paths, so that nothing heavy loads until a recipe asks for it.
BUILT_IN_TRAINERS = {
    "demo": "callback_trainer.tasks.demo:DemoTrainer",
    "causal-lm": "callback_trainer.tasks.sft:CausalLMTrainer",
    "dpo": "callback_trainer.tasks.dpo:DPOTrainer",
    "grpo": "callback_trainer.tasks.grpo:GRPOTrainer",
    "kto": "callback_trainer.tasks.kto:KTOTrainer",
    "distill": "callback_trainer.tasks.distill:DistillTrainer",
    "reward": "callback_trainer.tasks.reward:RewardTrainer",
}
BUILT_IN_CALLBACKS = {
    "EarlyStopping": "callback_trainer.callbacks.early_stopping:EarlyStopping",
    "EMA": "callback_trainer.callbacks.ema:EMA",
    "GenerateSamples": "callback_trainer.callbacks.generate_samples:GenerateSamples",
    "LoRA": "callback_trainer.callbacks.lora:LoRA",
    "Mirror": "callback_trainer.integrations.mirror.callback:Mirror",
    "Mixup": "callback_trainer.callbacks.mixup:Mixup",
    "NaNGuard": "callback_trainer.callbacks.nan_guard:NaNGuard",
    "PrecisionChecker": "callback_trainer.diagnostics.precision_checker:PrecisionChecker",
    "Profile": "callback_trainer.callbacks.profile:Profile",
    "Rollback": "callback_trainer.callbacks.rollback:Rollback",
    "SWA": "callback_trainer.callbacks.swa:SWA",
    "TimeLimit": "callback_trainer.callbacks.time_limit:TimeLimit",
    "Track": "callback_trainer.integrations.trackers.callback:Track",
}
CALLBACK_ADAPTERS = {
    "transformers.trainer_callback:TrainerCallback": (
        "callback_trainer.integrations.hf_callbacks.adapter:TransformersAdapter"
    ),
}
"""For the base class of another library's callbacks, the class that adapts them to ours."""

_trainers: dict[str, type] = {}


def register_trainer(cls: type, names: object) -> None:
    listed = (names,) if isinstance(names, str) else names
    if not isinstance(listed, tuple | list) or not all(isinstance(n, str) and n for n in listed):
        raise ConfigError(f"{cls.__name__}.name must be a string or a tuple of them: {names!r}.")
    for name in listed:
        holder = _trainers.get(name)
        taken_by = _path(holder) if holder else BUILT_IN_TRAINERS.get(name, _path(cls))
        if taken_by != _path(cls) and not (holder and _same_source(holder, cls)):
            raise ConfigError(
                f"The trainer name {name!r} is taken by {taken_by}. Give {cls.__name__} another."
            )
    _trainers.update(dict.fromkeys(listed, cls))


def find_trainer(name: str) -> Any:
    if name in _trainers:
        return _trainers[name]
    return _find(name, "trainer", {**dict.fromkeys(_trainers, ""), **BUILT_IN_TRAINERS})


def find_callback(name: str) -> Any:
    return _find(name, "callback", BUILT_IN_CALLBACKS)


def adapt_callback(given: Any) -> Any:
    for base in type(given).__mro__:
        if _path(base) in CALLBACK_ADAPTERS:
            return import_object(CALLBACK_ADAPTERS[_path(base)])(given)
    return given


def _find(name: str, what: str, known: dict[str, str]) -> Any:
    if name in known or ":" in name or "." in name:
        return import_object(known.get(name, name))
    raise ConfigError(
        f"There is no {what} named {name!r}. {suggest(name, known)} "
        "To use your own, write file.py:Class."
    )


def _path(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _same_source(one: type, other: type) -> bool:
    """One file can run both as a script and as a recipe's module."""
    files = {getattr(sys.modules.get(cls.__module__), "__file__", None) for cls in (one, other)}
    return one.__qualname__ == other.__qualname__ and len(files) == 1 and None not in files
