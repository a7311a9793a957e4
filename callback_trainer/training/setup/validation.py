"""Seeing that nothing which the user has set goes without effect."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ...config.choices import is_changed
from ...config.errors import ConfigError
from ...config.schema import TrainerConfig
from ...optimization.factories import contradicted_keys
from ...optimization.schedules import SCHEDULE_KEYS, Schedule
from ..parts import Parts
from ..stages import Stages


def can_evaluate(parts: Parts) -> bool:
    return bool(parts.data.evaluation) or "evaluate" in parts.overrides.stages


class _WatchedConfig:
    """Stands in for a config, and notes which keys are read."""

    def __init__(self, config: TrainerConfig, read: set[str]) -> None:
        vars(self).update(_config=config, _read=read)

    def __getattr__(self, name: str) -> Any:
        self._read.add(name)
        return getattr(self._config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._config, name, value)


@contextlib.contextmanager
def refusing_unread_keys(trainer: Any) -> Iterator[None]:
    """An override may make the optimizer in its own way, but must look at the keys that are set."""
    config, optimizers = trainer._loop_parts.config, trainer._loop_parts.optimizers
    read: set[str] = set()
    object.__setattr__(trainer, "config", _WatchedConfig(config, read))
    try:
        yield
    finally:
        object.__setattr__(trainer, "config", config)
    unused = contradicted_keys(optimizers.as_dict().values(), config)
    if not any(isinstance(each.scheduler, Schedule) for each in optimizers.by_name.values()):
        unused += [key for key in SCHEDULE_KEYS if is_changed(config, key)]
    for key in unused:
        if key not in read and "model_dump" not in read:
            raise ConfigError(
                f"The config sets {key} to {getattr(config, key)}, but the optimizer and the "
                f"scheduler are made without it. Use self.config.{key} where they are made, or "
                "remove the key."
            )


def after_building(trainer: Stages) -> None:
    parts, config = trainer._loop_parts, trainer._loop_parts.config
    parts.optimizers.check(parts.model.unwrapped)
    is_upwards = config.greater_is_better and is_changed(config, "greater_is_better")
    if is_upwards and not config.metric_for_best:
        raise ConfigError("greater_is_better is about metric_for_best. Set that too, or neither.")
    if config.load_best_at_end and not config.metric_for_best:
        raise ConfigError("load_best_at_end needs metric_for_best. Set that too, as in `loss`.")
    if config.micro_batch_size == "auto" and parts.strategy.is_sharded:
        raise ConfigError(
            "A sharded model cannot try a pass again on one process, as `micro_batch_size: auto` "
            "would. Set it to a number."
        )
    parts.triggers.can_evaluate = can_evaluate(parts)
    needs = _needs_of_evaluation(parts)
    if isinstance(config.eval_every, int):
        needs.append("eval_every")
    if needs and not can_evaluate(parts):
        raise ConfigError(f"{needs[0]} needs evaluations, but there is no eval_data. Pass some.")


def _needs_of_evaluation(parts: Parts) -> list[str]:
    needs = [key for key in ("metric_for_best", "eval_delay") if is_changed(parts.config, key)]
    if parts.optimizers.plateau_schedulers():
        needs.append("A ReduceLROnPlateau scheduler")
    return needs


def before_training(trainer: Any) -> None:
    parts = trainer._loop_parts
    parts.blueprint.refuse_changes(parts.config)
    for name in ("model", "optimizer"):
        if getattr(trainer, name, None) is None:
            raise ConfigError(
                f"trainer.{name} has been removed. Assign one, or build a new trainer."
            )
    check_parts(parts)
    length = parts.length
    parts.optimizers.check_scheduler_every(length.total_steps(), length.steps_per_epoch())
    parts.strategy.check_batches(parts.data.train and parts.data.train.batches_per_epoch())
    parts.evaluator.best.criterion()  # refuses a metric whose direction is not known
    config = parts.config
    if config.export_at_end or config.export_every or config.load_best_at_end:
        tokenizer, loader = trainer.tokenizer, trainer.train_dataloader
        parts.model.exporter.check(tokenizer, loader, config.export_dtype, parts.notices.say)
    # A callback or an override of the loop can ask for evaluations through `control`.
    in_the_loop = {"train", "epoch", "step", "optimizer_step", "log"}
    may_ask = trainer._callback_plan.events_in_use or parts.overrides.stages & in_the_loop
    needs = _needs_of_evaluation(parts)
    if needs and config.eval_every is None and not may_ask:
        raise ConfigError(f"{needs[0]} needs evaluations, and eval_every is off. Set it.")


def check_parts(parts: Parts) -> None:
    """Before training, and again whenever the model or an optimizer has been replaced."""
    model = parts.model
    if parts.ranks.size > 1 and not model.is_placed:
        raise ConfigError(
            "trainer.model was replaced, and the processes would train different models. "
            "Return it from create_model(), or from a post-create-model callback."
        )
    parts.optimizers.check(model.unwrapped)
    parts.unused_gradients.watch(model.named_parameters(), parts.optimizers.parameters())
    parts.nonfinite.watch(model.unwrapped if parts.config.skip_nonfinite else None)
