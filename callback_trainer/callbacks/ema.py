"""An exponential moving average of the weights."""

from typing import Annotated

from pydantic import Field
from pydantic.dataclasses import dataclass

from callback_trainer import Trainer

from .averaging import Average, Averaging
from .base import CHECKED


@dataclass(config=CHECKED, eq=False)
class EMA(Averaging[Average]):
    """A moving average of the weights, which evaluations, predictions and exports use.

    It covers the trained parameters and the running statistics of normalisation layers, and starts
    at their initial values. Each process saves its own copy.
    """

    decay: Annotated[float, Field(ge=0, lt=1)] = 0.999
    """After each update, `average = decay * average + (1 - decay) * weights`."""
    warmup: bool = True
    """At update n, the decay is at most `max(0.5, (n + 1) / (n + 10))`, so that the average of a
    short run is not mostly the untrained model."""

    def new_state(self, trainer: Trainer) -> Average:
        return Average()

    def _has_begun(self, trainer: Trainer) -> bool:
        return trainer.global_step > 0

    def pre_optimizer_step_callback(self, trainer: Trainer) -> None:
        if not trainer.global_step:  # a later pre-train callback may have changed the weights
            self._start_from_weights(trainer)

    def post_optimizer_step_callback(self, trainer: Trainer) -> None:
        step, decay = trainer.global_step, self.decay
        if self.warmup:
            decay = min(decay, max(0.5, (step + 1) / (step + 10)))
        self._blend(trainer, decay)
