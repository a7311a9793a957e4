"""`TrainerConfig`. Each key's description here is what the reference shows."""

import math
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from ..core.errors import suggest
from .callback_specs import Spec, normalise_spec
from .devices import parse_device
from .hooks import HooksConfig
from .settings import LocalPath, Settings, as_list, local_path, recipe_folder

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
"""The type of a key that says when: a count of updates, `epoch`, or `None` for never."""
Changeable = Literal["model", "train_data", "eval_data", "seed"]
Positive = Annotated[int, Field(gt=0)]
"""The type of a key or an argument that is a whole number above 0."""
Count = Annotated[int, Field(ge=0)]
"""The type of a key or an argument that is a whole number from 0."""
Rate = Annotated[float, Field(ge=0, allow_inf_nan=False)]
"""The type of a key or an argument that is a finite number from 0."""


class ParameterGroup(Settings):
    """An entry of `parameter_groups`."""

    match: str
    """A pattern for the whole name of a parameter, in which `*` stands for any text."""
    learning_rate: Rate | None = None
    """The highest rate of the schedule for these parameters."""
    weight_decay: Rate | None = None
    """Their weight decay."""

    @model_validator(mode="after")
    def _sets_something(self) -> "ParameterGroup":
        if self.learning_rate is None and self.weight_decay is None:
            raise ValueError(f"Give {self.match!r} a learning_rate or a weight_decay.")
        return self


class TrainerConfig(Settings):
    """A trainer's settings. Subclass it to add your own."""

    output_dir: LocalPath | None = None
    """The run folder. By default, a new one in `runs/`."""
    epochs: Positive | None = None
    """How often to go through the data. Without this and `max_steps`, once."""
    max_steps: Positive | None = None
    """How many updates to make. The first limit that is reached ends the run."""
    limit_train_batches: Positive | None = None
    """End each training epoch after so many batches, on each process."""
    limit_eval_batches: Positive | None = None
    """End each evaluation after so many batches, on each process."""

    batch_size: Positive = 8
    """Examples in a micro-batch, on each process."""
    eval_batch_size: Positive | None = None
    """The same for evaluating and predicting. By default, `batch_size`."""
    gradient_accumulation_steps: Positive = 1
    """Micro-batches in an update, on each process."""
    micro_batch_size: Positive | Literal["auto"] | None = None
    """Split each batch into parts of so many examples. `auto` splits when memory runs out."""
    shuffle: bool = True
    """Train in another order in each epoch. Iterable data is never shuffled."""
    drop_last: bool = False
    """Leave out the last examples of a training epoch, so that all processes get full batches."""
    num_workers: Count = 0
    """Processes that load data, for each training process."""
    iterable_sharding: Literal["auto", "trainer", "dataset"] = "auto"
    """Who shares iterable data among the processes. `auto` looks at their first batches."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] | None = 0
    """Seeds torch, NumPy and `random` before the model is made. `null` leaves them alone."""

    optimizer: Literal["adamw", "adam", "sgd", "adagrad", "rmsprop", "adafactor", "muon"] = "adamw"
    """One of torch's. `muon` is Muon for the hidden matrices and AdamW for the rest."""
    optimizer_options: dict[str, Any] = {}
    """Further arguments of the optimizer's class, such as `momentum`, `betas` or `eps`."""
    fused_optimizer: bool = True
    """Use torch's fused kernel for Adam and AdamW, and for SGD on CUDA."""
    learning_rate: Rate = 1e-3
    """The highest rate of the schedule."""
    min_learning_rate: Rate = 0.0
    """The rate at which a falling schedule ends."""
    weight_decay: Rate = 0.0
    """It applies to every parameter, unless `no_decay` is set."""
    no_decay: bool = False
    """Exempt biases, norms and all other parameters of one dimension from weight decay."""
    parameter_groups: Annotated[list[ParameterGroup], BeforeValidator(as_list)] = []
    """Entries with a pattern of names, `match`, and a `learning_rate` or `weight_decay` for it."""
    scheduler: Literal["constant", "linear", "cosine", "wsd"] = "constant"
    """How the rate falls. `wsd` holds it, then falls linearly in the last tenth."""
    scheduler_every: Literal["update", "epoch"] | None = None
    """When the schedule moves on. By default at each `update`, unless yours then collapses."""
    warmup_steps: Count = 0
    """Updates in which the rate rises from zero."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The same as a share of the run, rounded up."""
    max_grad_norm: Annotated[float, Field(gt=0)] | None = None
    """Clip each optimizer's gradients to this norm, and log `grad_norm`. `.inf` only logs."""
    skip_nonfinite: bool = True
    """Skip an update whose gradients are not finite. On a GPU this reads one value per update."""

    device: Annotated[str, BeforeValidator(lambda value: str(parse_device(value)))] = "auto"
    """`auto`, `cpu`, `mps`, `cuda`, `cuda:1` or `gpu:0,1`. A missing device is an error."""
    mixed_precision: Literal["no", "bf16", "fp16"] = "no"
    """Compute the loss under autocast. `fp16` also scales it."""
    compile: Annotated[bool | str, BeforeValidator(_word_as_flag)] = False
    """Compile the model: true, or the name of a `torch.compile` backend."""
    strategy: Literal["ddp", "fsdp"] = "ddp"
    """Keep the whole model on each process, or shard it. With one process they are the same."""
    shard_size: Positive | None = None
    """Under `fsdp`, shard within groups of so many processes, and replicate across the groups."""
    tensor_parallel: Positive = 1
    """Split layers over groups of so many processes, each of which works on one batch."""

    log_every: Interval = 50
    """When to log: a count of updates, `epoch`, or `null` for never."""
    eval_every: Interval = "epoch"
    """When to evaluate, in the same form."""
    save_every: Interval = None
    """When to write a checkpoint, in the same form."""
    snapshot_every: Interval = None
    """When to write a snapshot, in the same form."""
    snapshot_minutes: Annotated[float, Field(gt=0)] | None = 30
    """Also write a snapshot when nothing has been saved for this long. `null` turns that off."""
    export_every: Interval = None
    """When to write an export, in the same form as `log_every`."""
    log_first_step: bool = False
    """Also log the first update."""
    eval_delay: Count = 0
    """Updates before the first evaluation."""
    save_at_end: bool = True
    """Write a checkpoint after the last update."""
    export_at_end: bool = False
    """Write an export after the last update."""
    export_dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """The dtype of an export's weights. By default the model's, or float32 after a merge."""
    progress: bool = True
    """Show a bar on a terminal, and plain lines in a pipe."""

    keep_last: Positive | None = None
    """How many checkpoints and exports to keep, besides the best. By default, all."""
    metric_for_best: str | None = None
    """Each new best of this metric is saved. `eval_` is optional in the name."""
    greater_is_better: bool | None = None
    """Which way that metric counts. It is needed unless the name is well known, as `loss` is."""
    load_best_at_end: bool = False
    """End with the weights that scored best, and export those."""
    async_save: bool = False
    """Write checkpoints in the background."""
    resume: Literal["auto", False] | Path = "auto"
    """`auto` goes on from the run's newest checkpoint, a path starts from that one, false never."""
    allow_changes: Annotated[list[Changeable], BeforeValidator(as_list)] = []
    """Go on with a run although its `model`, `train_data`, `eval_data` or `seed` has changed."""
    stall_minutes: Annotated[float, Field(gt=0)] | None = 10
    """Report a process that has made no progress for this long. `null` turns that off."""
    timeout_minutes: Annotated[float, Field(gt=0, le=1e6)] = 30
    """How long processes wait for a stuck one before all of them end."""

    hooks: HooksConfig = Field(default_factory=HooksConfig)
    """Plain functions to call after updates and saves."""
    callbacks: list[Spec] = Field(default=[], repr=False)
    """Callbacks by name or import path, with their arguments."""

    fixed_keys: ClassVar[frozenset[str]] = frozenset(
        {"batch_size", "eval_batch_size", "gradient_accumulation_steps", "shuffle", "drop_last"}
        | {"num_workers", "iterable_sharding", "seed", "optimizer", "fused_optimizer"}
        | {"learning_rate", "weight_decay", "no_decay", "scheduler", "warmup_steps", "warmup_ratio"}
        | {"optimizer_options", "min_learning_rate", "parameter_groups", "scheduler_every"}
        | {"device", "mixed_precision", "compile", "strategy", "shard_size", "tensor_parallel"}
        | {"progress", "hooks", "callbacks", "limit_train_batches", "limit_eval_batches"}
    )
    """The keys that parts are built from. Changing one on a built trainer is refused."""
    neutral_keys: ClassVar[frozenset[str]] = frozenset(
        {"output_dir", "resume", "allow_changes", "seed", "eval_batch_size", "num_workers"}
        | {"device", "compile", "strategy", "shard_size", "tensor_parallel", "fused_optimizer"}
        | {"log_every", "log_first_step", "save_every", "snapshot_every", "snapshot_minutes"}
        | {"export_every", "save_at_end", "export_at_end", "export_dtype", "load_best_at_end"}
        | {"progress", "keep_last", "async_save", "stall_minutes", "timeout_minutes"}
        | {"iterable_sharding", "hooks", "callbacks", "micro_batch_size"}
    )
    """The keys in which a finished run may differ when it is started again."""

    @property
    def epoch_limit(self) -> int | None:
        """`epochs`, or 1 if no limit is set."""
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
        return [normalise_spec(spec, recipe_folder(info)) for spec in as_list(specs)]
