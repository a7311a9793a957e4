"""The flags of `accelerate launch`, which hold or are refused."""

import os
from typing import Any

from ...config.choices import is_chosen
from ...config.devices import parse_device
from ...config.errors import ConfigError
from ...config.schema import TrainerConfig
from .environment import is_on

_FOREIGN_PLUGINS = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_FSDP": "FSDP",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "parallelism",
}
_CONFIG_KEYS = {
    "ACCELERATE_MIXED_PRECISION": ("mixed_precision", "no"),
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": ("gradient_accumulation_steps", "1"),
    "ACCELERATE_DYNAMO_BACKEND": ("compile", "no"),
}
"""For each variable, the config's key, and the value that accelerate gives it without a flag."""


def adopt_launcher_settings(config: TrainerConfig) -> None:
    """A flag fills a key that the config leaves open, and must agree with one that it sets."""
    for variable, plugin in _FOREIGN_PLUGINS.items():
        if is_on(variable):
            raise ConfigError(
                f"accelerate's {plugin} plugin is on ({variable}), and this trainer does not drive "
                "it. Launch without it; to shard the model, set `strategy: fsdp`."
            )
    for variable, (key, unset) in _CONFIG_KEYS.items():
        if (value := os.environ.get(variable, unset).lower()) != unset:
            _adopt(config, key, value, variable)
    if is_on("ACCELERATE_USE_CPU") and parse_device(config.device).kind not in ("auto", "cpu"):
        raise _contradiction(config, "device", "cpu", "ACCELERATE_USE_CPU")
    if (
        options := [name for name, value in compile_options().items() if value]
    ) and not config.compile:
        raise ConfigError(
            f"The launcher has options for compiling ({', '.join(options)}), but nothing is "
            "compiled. Set `compile: true`, or launch without the --dynamo flags."
        )


def _adopt(config: TrainerConfig, key: str, value: str, variable: str) -> None:
    present = getattr(config, key)
    if value == ("inductor" if present is True else str(present)):  # `compile: true` is inductor
        return
    is_open = present == TrainerConfig.model_fields[key].default and not is_chosen(config, key)
    if not is_open or value == "fp8":
        raise _contradiction(config, key, value, variable)
    setattr(config, key, value)


def _contradiction(config: TrainerConfig, key: str, value: str, variable: str) -> ConfigError:
    return ConfigError(
        f"The launcher asks for {key} {value} ({variable}), but the config has "
        f"{getattr(config, key)}. Set it in the config alone."
    )


def compile_options() -> dict[str, Any]:
    """The arguments of `torch.compile` that the --dynamo flags ask for, besides the backend."""
    if is_on("ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION"):
        raise ConfigError(
            "The launcher asks for regional compilation, but `compile` takes the model whole. "
            "Launch without that flag, and call compile() on each block in create_model()."
        )
    options: dict[str, Any] = {}
    if (mode := os.environ.get("ACCELERATE_DYNAMO_MODE", "default")) != "default":
        options["mode"] = mode
    if is_on("ACCELERATE_DYNAMO_USE_FULLGRAPH"):
        options["fullgraph"] = True
    if "ACCELERATE_DYNAMO_USE_DYNAMIC" in os.environ:
        options["dynamic"] = is_on("ACCELERATE_DYNAMO_USE_DYNAMIC")
    return options
