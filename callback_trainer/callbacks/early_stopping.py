"""Ending a run that has stopped improving."""

import dataclasses

from pydantic.dataclasses import dataclass

from ..config.errors import ConfigError
from ..config.schema import Positive, Rate
from ..core.markers import priority
from ..metrics import best
from ..training.trainer import Trainer
from .base import CHECKED, PerTrainer, SavedFields


@dataclasses.dataclass
class Patience(SavedFields):
    best: float | None = None
    bad_evaluations: int = 0
    _has_warned: bool = False


@dataclass(config=CHECKED, eq=False)
class EarlyStopping(PerTrainer[Patience]):
    """Stops a run whose metric no longer improves. Only the loop's own evaluations count.

    The run stays ended when it is resumed, unless `patience` is raised.
    """

    metric: str | None = None
    """The metric to watch. By default `metric_for_best`, else `eval_loss`."""
    patience: Positive = 3
    """How many evaluations in a row may bring no improvement."""
    min_delta: Rate = 0.0
    """An evaluation must beat the best by more than this."""
    greater_is_better: bool | None = None
    """Which way the metric counts. By default the config or the metric's name decides."""

    def new_state(self, trainer: Trainer) -> Patience:
        return Patience()

    def pre_train_callback(self, trainer: Trainer) -> None:
        if not trainer.control.can_evaluate:
            raise ConfigError("EarlyStopping needs evaluations, but there is no eval_data.")
        name, greater = self._criterion(trainer)
        if self.greater_is_better is None and trainer.config.progress:
            trainer.report(f"For EarlyStopping, {best.describe_direction(name, greater)}.")
        self._stop_if_out_of_patience(trainer)

    def post_load_callback(self, trainer: Trainer) -> None:
        self._stop_if_out_of_patience(trainer)

    @priority(100)  # after callbacks that add metrics
    def post_evaluate_callback(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        if trainer.control.serving != "evaluate":  # a callback may score other data
            self._warn_if_nothing_counts(trainer)
            return
        state, (name, greater) = self.state_for(trainer), self._criterion(trainer)
        score = best.metric_named(name, metrics)
        if best.is_better(score, state.best, greater, self.min_delta):
            state.best, state.bad_evaluations = score, 0
        else:
            state.bad_evaluations += 1
        self._stop_if_out_of_patience(trainer)

    def _warn_if_nothing_counts(self, trainer: Trainer) -> None:
        state = self.state_for(trainer)
        is_idle = trainer.config.eval_every is None and state.best is None
        if is_idle and trainer.control.is_training and not state._has_warned:
            state._has_warned = True
            trainer.report(
                "EarlyStopping does not count a callback's own call of evaluate(), and eval_every "
                "is off. Set trainer.control.should_evaluate there instead.",
                "WARNING",
            )

    def _criterion(self, trainer: Trainer) -> tuple[str, bool]:
        config = trainer.config
        name, greater = self.metric or best.main_metric(config), self.greater_is_better
        if greater is None and best.is_main_metric(name, config):
            greater = best.greater_is_better(config)
        if greater is None:
            greater = best.known_direction(name, config)
        if greater is None:
            raise ConfigError(
                f"Tell EarlyStopping which way {name} improves: set greater_is_better."
            )
        return name, greater

    def _stop_if_out_of_patience(self, trainer: Trainer) -> None:
        count = self.state_for(trainer).bad_evaluations
        if count >= self.patience:
            trainer.control.should_stop = True
            trainer.report(f"EarlyStopping ends the run: {count} evaluations without improvement.")
