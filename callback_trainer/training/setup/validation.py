"""Seeing that nothing which the user has set goes without effect."""

from typing import Any

from ...config.choices import is_changed
from ...config.errors import ConfigError
from ...config.schema import TrainerConfig
from ...optimization.factories import contradicted_key
from ...optimization.schedules import Schedule
from ..parts import Parts
from ..stages import Stages

_TOO_LATE = (
    "config.{} was changed after the trainer was built, which has no effect. Change it in a "
    "pre-init callback, or build a new trainer."
)


def can_evaluate(parts: Parts) -> bool:
    return bool(parts.data.evaluation) or "evaluate" in parts.blueprint.overridden


def after_building(trainer: Stages) -> None:
    parts, config = trainer._loop_parts, trainer._loop_parts.config
    parts.optimizers.check(parts.model.unwrapped)
    is_upwards = config.greater_is_better and is_changed(config, "greater_is_better")
    if is_upwards and not config.metric_for_best:
        raise ConfigError("greater_is_better is about metric_for_best. Set that too, or neither.")
    if config.load_best_at_end and not config.metric_for_best:
        raise ConfigError("load_best_at_end needs metric_for_best. Set that too, as in `loss`.")
    parts.agenda.configure(config, can_evaluate(parts))
    _check_evaluation(trainer)
    _report_unused_keys(trainer, config)


def _check_evaluation(trainer: Stages) -> None:
    parts, config = trainer._loop_parts, trainer._loop_parts.config
    needs = [key for key in ("metric_for_best", "eval_delay") if is_changed(config, key)]
    if parts.optimizers.plateau_schedulers():
        needs.append("A ReduceLROnPlateau scheduler")
    if needs and config.eval_every is None:
        trainer.report(f"{needs[0]} needs evaluations, and eval_every is off.", "WARNING")
    if isinstance(config.eval_every, int):
        needs.append("eval_every")
    if needs and not can_evaluate(parts):
        raise ConfigError(f"{needs[0]} needs evaluations, but there is no eval_data. Pass some.")


def _report_unused_keys(trainer: Stages, config: TrainerConfig) -> None:
    """An override or a callback made the part, and may have used the key in a way of its own."""
    optimizers = trainer._loop_parts.optimizers
    key = contradicted_key(optimizers.as_dict().values(), config)
    if key is not None:
        trainer.report(
            f"The config sets {key} to {getattr(config, key)}, which the optimizer does not have. "
            f"Use self.config.{key} where the optimizer is made, or remove the key.",
            "WARNING",
        )
    schedulers = [each.scheduler for each in optimizers.by_name.values()]
    if is_changed(config, "scheduler") and not any(isinstance(s, Schedule) for s in schedulers):
        trainer.report(
            f"The config sets scheduler to {config.scheduler}, but another one is in use.",
            "WARNING",
        )


def before_training(trainer: Any) -> None:
    parts = trainer._loop_parts
    if key := parts.blueprint.changed_key(parts.config):
        raise ConfigError(_TOO_LATE.format(key))
    for name in ("model", "optimizer"):
        if getattr(trainer, name, None) is None:
            raise ConfigError(
                f"trainer.{name} has been removed. Assign one, or build a new trainer."
            )
    parts.check_for_training()
    parts.strategy.check_batches(parts.data.train and parts.data.train.batches_per_epoch())
    parts.agenda.configure(parts.config, can_evaluate(parts))


def after_training(trainer: Stages, moved: bool) -> None:
    parts = trainer._loop_parts
    if key := parts.blueprint.changed_key(parts.config):
        parts.notices.warn_once(_TOO_LATE.format(key))
    if (
        moved
        and not parts.agenda.has_trained
        and parts.saver.durable_step < parts.state.global_step
    ):
        parts.notices.warn_once(
            "train() made its updates without epoch() or iter_batches(), so they were not logged, "
            "evaluated or saved. Take the batches from one of those."
        )
