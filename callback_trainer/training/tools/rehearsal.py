"""One part of a check: a few updates, with notes on all state that can be seen."""

import collections
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...checkpoint.folders import saved_folders
from ...core.markers import Skip, priority
from .digests import digests
from .round_trip import SampleRecorder
from .trial import make_trial

SAMPLE = "sample.pickle"
_MIDDLE, _END, _EVAL_BATCHES = 2, 4, 4


@dataclass
class Rehearsal:
    """A callback that keeps a run short, and takes digests of its state at three points."""

    pause: bool
    middle_step: int
    last_step: int
    stages: collections.Counter[str] = field(default_factory=collections.Counter)
    start: dict[str, str] = field(default_factory=dict)
    middle: dict[str, str] = field(default_factory=dict)
    end: dict[str, str] = field(default_factory=dict)
    eval_batches: int = 0

    @priority(math.inf)
    def pre_train_callback(self, trainer: Any) -> None:
        self.start = digests(trainer)

    def post_optimizer_step_callback(self, trainer: Any) -> None:
        self.stages["update"] += 1
        trainer.control.should_pause |= self.pause and trainer.global_step == self.middle_step
        trainer.control.should_stop |= trainer.global_step == self.last_step

    def pre_eval_step_callback(self, trainer: Any) -> None:
        self.eval_batches += 1
        if self.eval_batches > _EVAL_BATCHES:
            raise Skip

    def post_evaluate_callback(self, trainer: Any) -> None:
        self.stages["evaluate"] += 1
        self.eval_batches = 0

    @priority(-math.inf)
    def pre_save_callback(self, trainer: Any) -> None:
        if trainer.global_step <= self.middle_step:
            self.middle = digests(trainer)
        else:
            self.end = digests(trainer)

    def post_commit_callback(self, trainer: Any, path: Path, kind: str) -> None:
        self.stages[kind] += 1


def rehearse(trainer: Any, folder: Path, pause: bool) -> Rehearsal:
    """Train to the end, or with `pause` to the middle. In a used folder, this resumes."""
    make_trial(trainer, folder)
    config = trainer.config
    middle, last = trainer.global_step + _MIDDLE, trainer.global_step + _END
    if (trainer.total_steps or 0) < last or trainer.global_step:
        config.epochs, config.max_steps = None, max(last, trainer.total_steps or 0)
    config.log_every, config.save_every, config.export_every = 1, middle, last
    config.snapshot_every, config.save_at_end = None, True
    config.eval_every, config.eval_delay = middle if trainer.control.can_evaluate else None, 0
    rehearsal = Rehearsal(pause, middle, last)
    trainer.add_callback(rehearsal)
    trainer.add_callback(SampleRecorder(folder / SAMPLE))
    saved = saved_folders(folder, "checkpoint")
    if saved and trainer._loop_parts.checkpointer.resume_setting() is None:
        # A trainer that has trained or loaded goes on from memory, and would not resume.
        trainer.add_callback("pre-train", lambda t: t.load(saved[-1][1]), priority=math.inf)
    trainer.train()
    return rehearsal
