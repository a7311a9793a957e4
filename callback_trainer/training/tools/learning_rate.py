"""The range test: training briefly at a rising rate, to see at which the loss falls and rises."""

import math
import os
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...checkpoint.errors import writing
from ...config.errors import ConfigError
from ...config.imports import import_extra
from ...config.registry import find_callback
from ...core.markers import Skip, priority
from ...errors import TrainingError
from ..loop.guards import honour_resume
from ..triggers import INTERVALS
from .trial import make_trial, remove_callbacks, scratch_folder, undoing

_FEWEST_STEPS = 10
_NEIGHBOURS = 3
"""A smoothed loss is the mean with so many losses on each side."""


@dataclass(frozen=True)
class LearningRateCurve:
    """What `find_learning_rate` has measured."""

    suggestion: float
    """A tenth of the rate at which the smoothed loss was lowest."""
    rates: list[float] = field(repr=False)
    """The rate of each update."""
    losses: list[float] = field(repr=False)
    """The loss of each update."""

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """The loss over the rate as a matplotlib figure. With `path`, it is written there."""
        figure = import_extra("matplotlib.figure", "plot").Figure((6, 4), layout="constrained")
        axes = figure.add_subplot(xscale="log", xlabel="learning rate", ylabel="loss")
        smoothed = _smoothed(self.losses)
        axes.plot(self.rates, self.losses, color="C0", alpha=0.3)
        axes.plot(self.rates, smoothed, color="C0", label="smoothed")
        axes.axvline(self.suggestion, color="C1", label=f"suggestion: {self.suggestion:g}")
        if fall := smoothed[0] - min(smoothed):  # the last losses would dwarf the rest
            axes.set_ylim(min(smoothed) - fall / 2, smoothed[0] + fall)
        axes.legend()
        if path is not None:
            with writing(Path(path)):
                figure.savefig(path, dpi=100)
        return figure


class RisingRate:
    """A callback that gives each update the next of `rates`, until the loss has shot up."""

    def __init__(self, rates: list[float]) -> None:
        self.rates = rates
        self.losses: list[float] = []
        self._before_epoch = 0
        self._shares: list[float] = []
        """Each parameter group's own rate over the first one's."""

    def pre_epoch_callback(self, trainer: Any) -> None:
        self._before_epoch = len(self.losses)
        trainer.control.allow_idle_epoch = bool(self.losses)  # a rate too high may spoil one

    @priority(math.inf)
    def pre_optimizer_step_callback(self, trainer: Any) -> None:
        groups = trainer.optimizer.param_groups
        if not self._shares:
            own = [float(group.get("initial_lr", group["lr"])) for group in groups]
            self._shares = [rate / own[0] if own[0] else 1.0 for rate in own]
        for group, share in zip(groups, self._shares, strict=False):
            group["lr"] = share * self.rates[len(self.losses)]

    def post_step_callback(self, trainer: Any, loss: Any) -> None:
        if self.losses and loss is not None and not math.isfinite(loss):
            trainer.control.should_pause = True

    def post_epoch_callback(self, trainer: Any) -> None:
        trainer.control.should_pause |= len(self.losses) == self._before_epoch

    @priority(-math.inf)
    def pre_log_callback(self, trainer: Any, metrics: dict[str, Any]) -> None:
        if trainer.control.serving != "log" or "loss" not in metrics:
            return
        if math.isfinite(metrics["loss"]):
            self.losses.append(metrics["loss"])
        is_over = len(self.losses) == len(self.rates) or not math.isfinite(metrics["loss"])
        trainer.control.should_pause |= is_over or self._has_shot_up()

    def _has_shot_up(self) -> bool:
        if len(self.losses) < _FEWEST_STEPS:
            return False
        smoothed = _smoothed(self.losses)
        best = min(smoothed)
        return smoothed[-1] - best > 3 * max(abs(smoothed[0]), smoothed[0] - best)


def find_learning_rate(
    trainer: Any, lowest: float, highest: float, steps: int
) -> LearningRateCurve:
    if not (0 < lowest < highest < math.inf and steps >= _FEWEST_STEPS):
        raise ConfigError(
            f"find_learning_rate() needs 0 < lowest < highest, and {_FEWEST_STEPS} steps or more."
        )
    rising = RisingRate([lowest * (highest / lowest) ** (n / (steps - 1)) for n in range(steps)])
    with scratch_folder() as scratch, undoing(trainer, "find_learning_rate")():
        if isinstance(trainer.config.resume, Path):
            honour_resume(trainer)
        make_trial(trainer, Path(scratch))
        _leave_only_training(trainer, steps)
        trainer.add_callback(rising)
        trainer.train()
    rates, losses = rising.rates[: len(rising.losses)], rising.losses
    return LearningRateCurve(_suggestion(trainer, rates, losses), rates, losses)


def _leave_only_training(trainer: Any, steps: int) -> None:
    config = trainer.config
    for key in INTERVALS.values():
        setattr(config, key, None)
    # One more than is made, so that the run pauses and does nothing that is due at an end.
    config.epochs, config.max_steps, config.log_every = None, trainer.global_step + steps + 1, 1
    trainer.scheduler = None
    trainer._loop_parts.recorder.take_means()  # the losses of earlier updates
    remove_callbacks(trainer, lambda cls: cls is find_callback("Rollback"))
    for stage in ("evaluate", "export", "save", "snapshot"):
        trainer.add_callback(f"pre-{stage}", _skip, priority=-math.inf)


def _skip(trainer: Any) -> None:
    raise Skip


def _smoothed(losses: list[float]) -> list[float]:
    windows = (losses[max(0, n - _NEIGHBOURS) : n + _NEIGHBOURS + 1] for n in range(len(losses)))
    return [statistics.fmean(window) for window in windows]


def _suggestion(trainer: Any, rates: list[float], losses: list[float]) -> float:
    smoothed = _smoothed(losses)
    best = smoothed.index(min(smoothed)) if smoothed else 0
    if best <= _NEIGHBOURS:
        raise TrainingError(
            f"The loss did not fall in {len(losses)} updates, so no rate can be suggested. Give "
            "find_learning_rate() a smaller `lowest` or more `steps`, or raise batch_size."
        )
    suggestion = float(f"{rates[best] / 10:.2g}")
    note = " It was still falling, so a higher one may be better." if best == len(rates) - 1 else ""
    trainer.report(
        f"Suggested learning_rate: {suggestion:g}. The loss was lowest at {rates[best]:.2g}.{note}"
    )
    return suggestion
