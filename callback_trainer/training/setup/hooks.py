"""`config.hooks`, served from the trainer's events."""

import math
import time
from pathlib import Path
from typing import Any

from ...config.hooks import LossLog, OtherLog
from ...distributed.launch import wait_for_device
from ..stages import Stages

_AFTER_COMMIT = {
    "checkpoint": "after_save_dcp",
    "snapshot": "after_save_snapshot",
    "export": "after_save_hf",
}


def attach_hooks(trainer: Stages) -> None:
    hooks: Any = trainer._loop_parts.config.hooks
    if hooks.after_train_step:
        trainer.add_callback(StepHooks())
    if any(getattr(hooks, key) for key in _AFTER_COMMIT.values()):
        trainer.add_callback(SaveHooks())
    for hook in {id(hook): hook for _, listed in hooks for hook in listed}.values():
        if hasattr(hook, "connect_trainer"):
            hook.connect_trainer(trainer)


def _position(trainer: Stages, step: int) -> dict[str, Any]:
    return {
        "step": step,
        "epoch": trainer._loop_parts.state.epoch,
        "total_step": trainer._loop_parts.length.total_steps(),
        "total_epoch": trainer._loop_parts.config.epoch_limit,
    }


class StepHooks:
    """The callback that calls `after_train_step`."""

    def __init__(self) -> None:
        self._clock = time.perf_counter()

    def pre_epoch_callback(self, trainer: Stages) -> None:
        self._clock = time.perf_counter()

    def post_optimizer_step_callback(self, trainer: Stages) -> None:
        wait_for_device(trainer._loop_parts.device)
        parts, now = trainer._loop_parts, time.perf_counter()
        window = parts.accumulator.window
        total = sum(float(loss) * weight for loss, weight in window.losses)
        weight = window.weight if window.losses else 0.0
        totals, weights = parts.ranks.tally("hooks", total, weight)
        losses = LossLog(
            loss=totals.sum / weights.sum if weights.sum else math.nan,
            local_loss=total / weight if weight else math.nan,
        )
        other = OtherLog(
            learning_rate=parts.optimizers.rates()["learning_rate"],
            grad_norm=parts.state.grad_norm,
            samples_seen=parts.state.samples_seen,
            step_time=now - self._clock,
        )
        self._clock = now
        hooks: Any = trainer._loop_parts.config.hooks.after_train_step
        for hook in hooks:
            hook(loss_log=losses, other_log=other, **_position(trainer, parts.state.global_step))


class SaveHooks:
    """The callback that calls the hooks for saved folders."""

    def post_commit_callback(self, trainer: Stages, path: Path, step: int, kind: str) -> None:
        for hook in getattr(trainer._loop_parts.config.hooks, _AFTER_COMMIT[kind]):
            hook(checkpoint=path, **_position(trainer, step))
