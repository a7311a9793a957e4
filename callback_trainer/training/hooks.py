"""`config.hooks`, served from the trainer's events."""

from __future__ import annotations

import math
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..config.hooks import LossLog, OtherLog

if TYPE_CHECKING:
    from .trainer import Trainer

_AFTER_COMMIT = {
    "checkpoint": "after_save_dcp",
    "snapshot": "after_save_snapshot",
    "export": "after_save_hf",
}


def attach_hooks(trainer: Trainer) -> None:
    hooks: Any = trainer.config.hooks
    if hooks.after_train_step:
        trainer.add_callback(StepHooks())
    if any(getattr(hooks, key) for key in _AFTER_COMMIT.values()):
        trainer.add_callback(SaveHooks())
    for hook in {id(hook): hook for _, listed in hooks for hook in listed}.values():
        if hasattr(hook, "connect_trainer"):
            hook.connect_trainer(trainer)


def _position(trainer: Trainer, step: int) -> dict[str, Any]:
    return {
        "step": step,
        "epoch": trainer.state.epoch,
        "total_step": trainer.total_steps,
        "total_epoch": trainer.config.epoch_limit,
    }


class StepHooks:
    def __init__(self) -> None:
        self._clock = time.perf_counter()

    def pre_epoch_callback(self, trainer: Trainer) -> None:
        self._clock = time.perf_counter()

    def post_optimizer_step_callback(self, trainer: Trainer) -> None:
        engine, now = trainer._engine, time.perf_counter()
        total = sum(float(loss) * weight for loss, weight in engine.window.losses)
        weight = engine.window.weight
        totals, weights = engine.ranks.exchange("hooks", total, weight)
        losses = LossLog(
            loss=sum(totals) / sum(weights), local_loss=total / weight if weight else math.nan
        )
        other = OtherLog(
            learning_rate=float(engine.learning_rate),
            grad_norm=trainer.state.grad_norm,
            samples_seen=trainer.state.samples_seen,
            step_time=now - self._clock,
        )
        self._clock = now
        hooks: Any = trainer.config.hooks.after_train_step
        for hook in hooks:
            hook(loss_log=losses, other_log=other, **_position(trainer, trainer.global_step))


class SaveHooks:
    def post_commit_callback(self, trainer: Trainer, path: Path, step: int, kind: str) -> None:
        for hook in getattr(trainer.config.hooks, _AFTER_COMMIT[kind]):
            hook(checkpoint=path, **_position(trainer, step))
