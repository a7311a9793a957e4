"""Saving and stopping before a job's time is up."""

import dataclasses
import time

from pydantic.dataclasses import dataclass

from callback_trainer import ConfigError, Rate, Trainer

from .base import CHECKED, PerTrainer


@dataclasses.dataclass
class Clock:
    """When one trainer's time is up, by `time.monotonic`."""

    deadline: float | None = None


@dataclass(config=CHECKED, eq=False)
class TimeLimit(PerTrainer[Clock]):
    """Pauses the run once `train()` has lasted so long. A resumed run gets as long again."""

    seconds: Rate = 0.0
    """The limit is the sum of these three."""
    minutes: Rate = 0.0
    """Minutes to add to that."""
    hours: Rate = 0.0
    """Hours to add to that."""

    def __post_init__(self) -> None:
        if not (self.seconds or self.minutes or self.hours):
            raise ConfigError("TimeLimit needs seconds, minutes or hours.")

    def new_state(self, trainer: Trainer) -> Clock:
        return Clock()

    def pre_train_callback(self, trainer: Trainer) -> None:
        limit = self.seconds + 60 * self.minutes + 3600 * self.hours
        self.state_for(trainer).deadline = time.monotonic() + limit

    def post_step_callback(self, trainer: Trainer) -> None:
        clock = self.state_for(trainer)
        if clock.deadline is not None and time.monotonic() >= clock.deadline:
            clock.deadline, trainer.control.should_pause = None, True
            trainer.report("TimeLimit: the time is up, so the run saves. Train again to go on.")
