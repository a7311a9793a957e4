"""An even average of the weights late in a run."""

import contextlib
import dataclasses

from pydantic.dataclasses import dataclass

from callback_trainer import CallbackError, ConfigError, Positive, Trainer

from .averaging import Average, Averaging
from .base import CHECKED
from .ema import EMA


@dataclasses.dataclass
class EvenAverage(Average):
    """An average, with what it takes to add one more set of weights evenly."""

    count: int = 0
    latest_step: int = 0
    """The update whose weights were added last."""


@dataclass(config=CHECKED, eq=False)
class SWA(Averaging[EvenAverage]):
    """An even average of the weights from `start` on, for evaluations, predictions and exports.

    It covers what `EMA` does. Before `start`, the model's own weights are used.
    """

    start: Positive | None = None
    """The first update whose weights count. By default, the last quarter of the run counts."""
    every: Positive = 1
    """The updates from one set of weights that counts to the next."""

    def new_state(self, trainer: Trainer) -> EvenAverage:
        return EvenAverage()

    def _has_begun(self, trainer: Trainer) -> bool:
        return self.state_for(trainer).count > 0

    def _first_step(self, trainer: Trainer) -> int:
        total = trainer.total_steps
        if self.start is not None:
            return self.start
        if total is None:
            raise ConfigError("SWA cannot tell how long this run is. Set its start, or max_steps.")
        return total * 3 // 4 + 1

    def pre_epoch_callback(self, trainer: Trainer) -> None:
        self._first_step(trainer)  # it may refuse, and should do so before any update
        with contextlib.suppress(CallbackError):
            trainer.get_callback(EMA)
            raise ConfigError("Evaluations and exports can use SWA or EMA, not both. Keep one.")

    def post_optimizer_step_callback(self, trainer: Trainer) -> None:
        state, step = self.state_for(trainer), trainer.global_step
        if step < (state.latest_step + self.every if state.count else self._first_step(trainer)):
            return
        if state.count:
            self._blend(trainer, state.count / (state.count + 1))
        else:
            self._start_from_weights(trainer)
        state.count, state.latest_step = state.count + 1, step

    def post_load_weights_callback(self, trainer: Trainer) -> None:
        self.state_for(trainer).count = 0  # the average starts again

    def post_train_callback(self, trainer: Trainer) -> None:
        step, first = trainer.global_step, self._first_step(trainer)
        if step < first:
            message = f"SWA has no average yet: it starts at step {first}, and this is step {step}."
            trainer.report(message, "INFO" if trainer.control.is_trial else "WARNING")
