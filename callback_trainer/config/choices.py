"""Which of a config's values the user chose."""

from .schema import TrainerConfig

# Nobody writes all of these out, so a config that has them was dumped, with every default.
_SIGNS_OF_A_DUMP = {"fused_optimizer", "iterable_sharding", "log_first_step", "eval_delay"}


def is_changed(config: TrainerConfig, key: str) -> bool:
    return bool(getattr(config, key) != type(config).model_fields[key].default)


def is_chosen(config: TrainerConfig, key: str) -> bool:
    """Whether the user set the key, even if to its default."""
    given = config.model_fields_set
    return is_changed(config, key) or (key in given and not given >= _SIGNS_OF_A_DUMP)
