"""Ending a run that has stopped improving."""

import dataclasses
from typing import Any

from pydantic.dataclasses import dataclass

from callback_trainer import ConfigError, Positive, Rate, Trainer, priority

from .base import CHECKED, PerTrainer, SavedFields


@dataclasses.dataclass
class Patience(SavedFields):
    """One trainer's best score, and how many evaluations have not improved on it."""

    best: float | None = None
    bad_evaluations: int = 0
    scores_since: int = 0
    """The trainer's `state.scores_since` for these scores. It changes with the evaluation data."""
    _own_evaluation_at: int | None = None
    """The latest step at which an evaluation that a callback started has counted."""
    _has_warned: bool = False


@dataclass(config=CHECKED, eq=False)
class EarlyStopping(PerTrainer[Patience]):
    """Stops a run whose metric no longer improves.

    The loop's own evaluations count. With `eval_every` off, so does a callback's `evaluate()`
    without arguments. The run stays ended when it is resumed, unless `patience` is raised. The
    count starts again for other evaluation data.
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
        criterion = trainer.metric_criterion(self.metric, self.greater_is_better)
        if self.greater_is_better is None and trainer.config.progress:
            trainer.report(f"For EarlyStopping, {criterion}.")
        self._stop_if_out_of_patience(trainer)

    def post_load_callback(self, trainer: Trainer) -> None:
        self.state_for(trainer)._own_evaluation_at = None
        self._stop_if_out_of_patience(trainer)

    @priority(100)  # after callbacks that add metrics
    def post_evaluate_callback(
        self, trainer: Trainer, metrics: dict[str, float], data: Any
    ) -> None:
        state, is_the_loops = self._patience(trainer), trainer.control.serving == "evaluate"
        if not is_the_loops and not self._counts_own_evaluation(trainer, data):
            return
        if state._own_evaluation_at == trainer.global_step:
            return  # these weights have been counted
        if not is_the_loops:
            state._own_evaluation_at = trainer.global_step
        criterion = trainer.metric_criterion(self.metric, self.greater_is_better)
        score = criterion.score(metrics)
        if criterion.is_better(score, state.best, self.min_delta):
            state.best, state.bad_evaluations = score, 0
        else:
            state.bad_evaluations += 1
        self._stop_if_out_of_patience(trainer)

    def _counts_own_evaluation(self, trainer: Trainer, data: Any) -> bool:
        if trainer.config.eval_every is not None or not trainer.control.is_training:
            return False
        state = self.state_for(trainer)
        if state.best is None and not state._has_warned:
            state._has_warned = True
            trainer.report(
                "eval_every is off, so EarlyStopping counts a callback's own evaluate(), but not "
                "evaluate(data). Set trainer.control.should_evaluate there instead, which counts "
                "for the best checkpoint too.",
                "WARNING",
            )
        return data is None

    def _patience(self, trainer: Trainer) -> Patience:
        """The state, started again if the evaluation data has changed."""
        state = self.state_for(trainer)
        if state.scores_since != trainer.state.scores_since:
            state.scores_since = trainer.state.scores_since
            state.best, state.bad_evaluations = None, 0
        return state

    def _stop_if_out_of_patience(self, trainer: Trainer) -> None:
        count = self._patience(trainer).bad_evaluations
        if count >= self.patience:
            trainer.control.should_stop = True
            trainer.report(f"EarlyStopping ends the run: {count} evaluations without improvement.")
