"""`TrainerConfig`. docs/config.md explains each key."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from ..core.errors import suggest
from .callback_specs import Spec, normalise_spec
from .devices import parse_device
from .hooks import HooksConfig
from .settings import LocalPath, Settings, local_path, recipe_folder

_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _word_as_flag(value: Any) -> Any:
    return _WORDS.get(value.lower(), value) if isinstance(value, str) else value


def _interval(value: Any) -> Any:
    word = str(value).strip().lower()
    if word in ("none", "null", "epoch"):
        return word if word == "epoch" else None
    if word.removesuffix(".0").isdecimal() and 0 < float(word) < math.inf:
        return int(float(word))
    raise ValueError(f"Use a positive count of updates, 'epoch', or null for never, not {value!r}.")


Interval = Annotated[int | Literal["epoch"] | None, BeforeValidator(_interval)]
Positive = Annotated[int, Field(gt=0)]
Count = Annotated[int, Field(ge=0)]
Rate = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class TrainerConfig(Settings):
    """A trainer's settings. Subclass it to add your own."""

    output_dir: LocalPath | None = None
    epochs: Positive | None = None
    max_steps: Positive | None = None

    batch_size: Positive = 8
    gradient_accumulation_steps: Positive = 1
    shuffle: bool = True
    num_workers: Count = 0
    iterable_sharding: Literal["auto", "trainer", "dataset"] = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    optimizer: Literal["adamw", "adam", "sgd", "adagrad", "rmsprop", "adafactor"] = "adamw"
    fused_optimizer: bool = True
    learning_rate: Rate = 1e-3
    weight_decay: Rate = 0.0
    scheduler: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Count = 0
    max_grad_norm: Annotated[float, Field(gt=0)] | None = None

    device: Annotated[str, BeforeValidator(lambda value: str(parse_device(value)))] = "auto"
    mixed_precision: Literal["no", "bf16", "fp16"] = "no"
    compile: Annotated[bool | str, BeforeValidator(_word_as_flag)] = False
    strategy: Literal["ddp", "fsdp"] = "ddp"

    log_every: Interval = 50
    eval_every: Interval = "epoch"
    save_every: Interval = None
    snapshot_every: Interval = None
    export_every: Interval = None
    log_first_step: bool = False
    eval_delay: Count = 0
    save_at_end: bool = True
    export_at_end: bool = False
    progress: bool = True

    keep_last: Positive | None = None
    metric_for_best: str | None = None
    greater_is_better: bool = False
    async_save: bool = False
    resume: Literal["auto", False] | Path = "auto"

    hooks: HooksConfig = Field(default_factory=HooksConfig)
    callbacks: list[Spec] = []

    @property
    def epoch_limit(self) -> int | None:
        return 1 if self.epochs is None and self.max_steps is None else self.epochs

    @field_validator(
        "optimizer", "scheduler", "mixed_precision", "strategy", "iterable_sharding", mode="before"
    )
    @classmethod
    def _choose(cls, value: Any, info: ValidationInfo) -> Any:
        if info.field_name == "mixed_precision" and (value is False or value is None):
            return "no"  # other YAML readers turn `no` into false
        choices = get_args(cls.model_fields[str(info.field_name)].annotation)
        if not choices or value in choices:  # a subclass may have opened the key up
            return value
        word = str(value).strip().lower()
        if word not in choices:
            raise ValueError(f"{value!r} is not known. {suggest(word, choices)}")
        return word

    @field_validator("resume", mode="before")
    @classmethod
    def _resume_from(cls, value: Any) -> Any:
        value = _word_as_flag(value)
        if value is True or str(value).lower() == "auto":
            return "auto"
        if value is not False and not isinstance(value, str | Path):
            raise ValueError(f"Use 'auto', false or a checkpoint's path, not {value!r}.")
        return value and local_path(Path(value))

    @field_validator("callbacks", mode="before")
    @classmethod
    def _name_callbacks(cls, specs: Any, info: ValidationInfo) -> list[Spec]:
        if isinstance(specs, dict) and "name" not in specs:
            specs = [{name: arguments} for name, arguments in specs.items()]
        listed = specs if isinstance(specs, list | tuple) else [specs] * (specs is not None)
        return [normalise_spec(spec, recipe_folder(info)) for spec in listed]
