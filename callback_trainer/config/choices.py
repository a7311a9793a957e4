"""Which of a config's values the user chose, and which keys are the trainer's to act on."""

import inspect
from typing import Any

from .schema import TrainerConfig

# Nobody writes all of these out, so a config that has them was dumped, with every default.
_SIGNS_OF_A_DUMP = {"fused_optimizer", "iterable_sharding", "log_first_step", "eval_delay"}
LATER_KEYS = (
    "drop_last",
    "eval_batch_size",
    "load_best_at_end",
    "no_decay",
    "shard_size",
    "snapshot_minutes",
    "stall_minutes",
    "tensor_parallel",
    "timeout_minutes",
    "warmup_ratio",
)
"""Keys that came after the first release, when subclasses may already have had their own."""


def is_changed(config: TrainerConfig, key: str) -> bool:
    return bool(getattr(config, key) != type(config).model_fields[key].default)


def is_chosen(config: TrainerConfig, key: str) -> bool:
    """Whether the user set the key, even if to its default."""
    given = config.model_fields_set
    return is_changed(config, key) or (key in given and not given >= _SIGNS_OF_A_DUMP)


def is_subclass_key(config: TrainerConfig, key: str) -> bool:
    """Whether this is one of the later keys, and the user's config class declares it itself."""
    return key in LATER_KEYS and any(
        key in inspect.get_annotations(cls)
        for cls in type(config).__mro__
        if cls.__module__.partition(".")[0] != "callback_trainer"
    )


def setting(config: TrainerConfig, key: str) -> Any:
    """One of the later keys, as the trainer takes it: a subclass's own key means nothing to it."""
    if is_subclass_key(config, key):
        return TrainerConfig.model_fields[key].default
    return getattr(config, key)
