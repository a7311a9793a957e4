"""One pass over the evaluation data, and what follows from its result."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..config.errors import ConfigError
from ..core.errors import suggest
from ..core.wrapper import is_overridden
from ..data.feed import END
from ..errors import TrainingError
from ..metrics.meters import Meters, as_scalar
from .losses import checked_weight

if TYPE_CHECKING:
    from .trainer import Trainer


def is_possible(trainer: Trainer) -> bool:
    return "eval" in trainer._engine.feeds or is_overridden(type(trainer), "evaluate")


def follows_metric(scheduler: Any) -> bool:
    return isinstance(scheduler, ReduceLROnPlateau)


def run(trainer: Trainer) -> dict[str, float]:
    engine, meters = trainer._engine, Meters()
    if "eval" not in engine.feeds:
        raise ConfigError(
            "There is nothing to evaluate. Pass eval_data, or return it from create_data."
        )
    feed, count = engine.feeds["eval"], 0
    of_training = engine.recorded, engine.fetched, engine.batch_is_list_of_examples
    try:
        feed.rewind()
        feed.open(0)
        # Ranks sum on their own and meet once, so they need not have equally many batches.
        while (batch := engine.next_batch(feed)) is not END:
            count += 1
            _evaluate_batch(trainer, batch, meters)
        total = sum(*engine.ranks.exchange("the end of an evaluation", count))
        feed.commit(0)
        feed.end_epoch()
    finally:
        engine.recorded, engine.fetched, engine.batch_is_list_of_examples = of_training
    if not total:
        raise TrainingError(
            "eval_data gave no example. An iterator runs dry; pass a list or a dataset."
        )
    means = meters.take_means(engine.ranks) or {"loss": math.nan}
    return {f"eval_{name.removeprefix('eval_')}": mean for name, mean in means.items()}


def _evaluate_batch(trainer: Trainer, batch: Any, meters: Meters) -> None:
    engine = trainer._engine
    recorded = engine.recorded = []
    engine.eval_weight = None
    means = trainer.eval_step(batch)
    weight = engine.eval_weight
    if weight is None:  # skipped, perhaps with a result
        if means is None:
            return
        weight = checked_weight(trainer.batch_weight(batch))
    if not isinstance(means, Mapping):
        raise TrainingError(
            f'eval_step() must return a dict such as {{"loss": loss}}, not {means!r}.'
        )
    for name, value in means.items():
        meters.add(name, as_scalar(name, value), weight)
    for name, value in recorded:
        meters.add_recorded(name, value, weight)


def metric_named(name: str, metrics: Mapping[str, Any]) -> float:
    """`accuracy` and `eval_accuracy` are the same metric."""
    for key in (name, f"eval_{name}"):
        if key in metrics:
            return float(metrics[key])
    raise ConfigError(f"The evaluation has no metric {name!r}. {suggest(name, metrics)}")


def note_result(trainer: Trainer, metrics: Mapping[str, Any]) -> bool:
    """Log an evaluation of the run. True if it is a new best."""
    config, state = trainer.config, trainer.state
    if not isinstance(metrics, Mapping):
        raise TrainingError(f"evaluate() must return a dict of numbers, not {metrics!r}.")
    trainer._engine.write_record(metrics)
    plateau = follows_metric(trainer.scheduler)
    if not (config.metric_for_best or plateau):
        return False
    # A callback may have added the metric on one rank only, or with a value of its own on each.
    name = config.metric_for_best or "eval_loss"
    score = trainer._engine.ranks.on_main("the best metric", lambda: metric_named(name, metrics))
    if plateau:
        trainer.scheduler.step(score)
    sign = 1 if config.greater_is_better else -1
    improved = state.best_metric is None or sign * score > sign * state.best_metric
    if not (config.metric_for_best and improved and math.isfinite(score)):
        return False
    state.best_metric, state.best_step = score, state.global_step
    return True
