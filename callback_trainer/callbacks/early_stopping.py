"""Ending a run that has stopped improving."""

import dataclasses
import math

from pydantic.dataclasses import dataclass

from ..config.errors import ConfigError
from ..config.schema import Positive, Rate
from ..core.markers import priority
from ..training.evaluation import is_possible, metric_named
from ..training.trainer import Trainer
from .base import CHECKED, PerTrainer, SavedFields


@dataclasses.dataclass
class Patience(SavedFields):
    best: float | None = None
    bad_evaluations: int = 0


@dataclass(config=CHECKED, eq=False)
class EarlyStopping(PerTrainer[Patience]):
    """Stops after `patience` evaluations in a row that beat the best by `min_delta` or less.

    `metric` and `greater_is_better` default to the config's; without those, to `eval_loss`.
    """

    metric: str | None = None
    patience: Positive = 3
    min_delta: Rate = 0.0
    greater_is_better: bool | None = None

    def new_state(self, trainer: Trainer) -> Patience:
        return Patience()

    def pre_train_callback(self, trainer: Trainer) -> None:
        if not is_possible(trainer):
            raise ConfigError("EarlyStopping needs evaluations, but there is no eval_data.")
        self._stop_if_out_of_patience(trainer)

    def post_load_callback(self, trainer: Trainer) -> None:
        self._stop_if_out_of_patience(trainer)

    @priority(100)  # after callbacks that add metrics
    def post_evaluate_callback(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        if not trainer.is_running:
            return
        state, (name, sign) = self.state_for(trainer), self._criterion(trainer)
        score = metric_named(name, metrics)
        if math.isfinite(score) and (
            state.best is None or sign * (score - state.best) > self.min_delta
        ):
            state.best, state.bad_evaluations = score, 0
        else:
            state.bad_evaluations += 1
        self._stop_if_out_of_patience(trainer)

    def _criterion(self, trainer: Trainer) -> tuple[str, int]:
        configured = trainer.config.metric_for_best or "eval_loss"
        name = self.metric or configured
        greater = self.greater_is_better
        if greater is None and name.removeprefix("eval_") == configured.removeprefix("eval_"):
            greater = trainer.config.greater_is_better
        if greater is None and not name.endswith(("loss", "perplexity", "error")):
            raise ConfigError(
                f"Tell EarlyStopping which way {name} improves: set greater_is_better."
            )
        return name, 1 if greater else -1

    def _stop_if_out_of_patience(self, trainer: Trainer) -> None:
        count = self.state_for(trainer).bad_evaluations
        if count >= self.patience:
            trainer.control.should_stop = True
            trainer.report(f"EarlyStopping ends the run: {count} evaluations without improvement.")
