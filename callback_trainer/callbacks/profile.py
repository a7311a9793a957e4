"""Where the time of a few updates goes."""

import contextlib
import dataclasses
import functools
import math
from typing import Any

import torch
from pydantic.dataclasses import dataclass

from callback_trainer import (
    Ending,
    Positive,
    Trainer,
    only_watches,
    priority,
    trace_callbacks,
    writing,
)

from .base import CHECKED, PerTrainer


class Recording:
    """torch's profiler and the trace of stages and callbacks, from one update on."""

    def __init__(self, trainer: Trainer) -> None:
        self._first_step = trainer.global_step + 1
        self._open = contextlib.ExitStack()
        self._profiler = self._open.enter_context(torch.profiler.profile(acc_events=True))
        self._trace = self._open.enter_context(trace_callbacks(trainer))

    def finish(self, trainer: Trainer) -> None:
        self._open.close()
        if trainer.global_step < self._first_step:  # the run has failed, or gone back
            return
        steps, table = f"{self._first_step}-{trainer.global_step}", self._table()
        file = trainer.run_folder / "profile" / f"steps-{steps}-rank-{trainer.rank}.json"
        with writing(file):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.with_suffix(".txt").write_text(f"{table}\n", encoding="utf-8")
            self._profiler.export_chrome_trace(str(file))
        trainer.report(f"The time of steps {steps}, whose trace is {file}:\n{table}")

    def _table(self) -> str:
        """Each row is without what ran inside it, so the rows add up to the whole."""
        whole = max(self._trace.seconds, 1e-9)
        # `epoch` itself does nothing but fetch batches, and may have begun before the trace.
        rows: list[tuple[float, Any, str]] = [
            (tally.own_seconds, tally.calls, tally.name)
            for tally in self._trace.tallies
            if tally.name != "epoch" and not tally.callback.startswith("Profile.")
        ]
        rows.append((whole - sum(row[0] for row in rows), "", "data"))
        lines = [
            f"{seconds * 1e3:10.1f}{seconds / whole:7.0%}{calls:>7}  {name}"
            for seconds, calls, name in sorted(rows, key=lambda row: -row[0])
        ]
        return "\n".join([f"{'ms':>10}{'share':>7}{'calls':>7}  where", *lines])


@dataclasses.dataclass
class ProfileState:
    """What a `Profile` keeps for one trainer while `train()` runs."""

    recording: Recording | None = None


@dataclass(config=CHECKED, eq=False)
class Profile(PerTrainer[ProfileState]):
    """A callback that writes torch's trace of a few updates, and a table of where their time went.

    Each process writes its own, into `profile/` in the run folder.
    """

    start: Positive = 3
    """The first update to profile. The earliest ones are slower than the rest."""
    steps: Positive = 3
    """How many updates to profile."""

    def new_state(self, trainer: Trainer) -> ProfileState:
        return ProfileState()

    def _is_due(self, trainer: Trainer) -> bool:
        """Whether the coming update is one to profile."""
        return self.start <= trainer.global_step + 1 < self.start + self.steps

    @priority(math.inf)
    def pre_epoch_callback(self, trainer: Trainer) -> None:
        self._begin_if_due(trainer)

    @priority(math.inf)
    @only_watches
    def post_step_callback(self, trainer: Trainer) -> None:
        self._begin_if_due(trainer)  # already now, so that fetching the next batch counts

    @priority(-math.inf)
    @only_watches
    def pre_step_callback(self, trainer: Trainer) -> None:
        if not self._is_due(trainer):
            self._finish(trainer)

    def post_train_callback(self, trainer: Trainer) -> None:
        if trainer.global_step < self.start and not trainer.control.is_trial:
            trainer.report(f"Profile starts at step {self.start}, which is not reached.", "WARNING")

    def _begin_if_due(self, trainer: Trainer) -> None:
        state = self.state_for(trainer)
        if state.recording is None and self._is_due(trainer) and not trainer.control.is_trial:
            state.recording = Recording(trainer)
            trainer.control.call_at_end(functools.partial(self._finish, trainer))

    def _finish(self, trainer: Trainer, ending: Ending | None = None) -> None:
        state = self.state_for(trainer)
        recording, state.recording = state.recording, None
        if recording is not None:
            recording.finish(trainer)
