"""What callbacks ask of the loop."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from ..core.errors import UserError, suggest
from .triggers import INTERVALS, Triggers

FLAGS = {f"should_{request}": request for request in (*INTERVALS, "end_epoch", "stop", "pause")}


def _flag(request: str) -> Any:
    def write(control: "Control", value: bool) -> None:
        (control.requests.add if value else control.requests.discard)(request)

    return property(lambda control: request in control.requests, write)


class Ending(NamedTuple):
    """How a call of `train()` has ended."""

    status: str
    """As in train_result.json: finished, stopped, diverged, interrupted or failed."""
    error: BaseException | None
    """What `train()` is about to raise."""
    is_shared: bool
    """All processes have come to the same end, so they can still `gather`."""


class Control:
    """Flags that any callback on any process can set. Each is served after the current update."""

    should_log: bool = _flag("log")
    """Write a log record."""
    should_evaluate: bool = _flag("evaluate")
    """Evaluate, and count the result for patience, plateaus and the best."""
    should_export: bool = _flag("export")
    """Write an export."""
    should_save: bool = _flag("save")
    """Write a checkpoint."""
    should_snapshot: bool = _flag("snapshot")
    """Write a snapshot, unless a checkpoint is written."""
    should_end_epoch: bool = _flag("end_epoch")
    """Leave out the rest of this epoch."""
    should_stop: bool = _flag("stop")
    """End the run as its last update would."""
    should_pause: bool = _flag("pause")
    """Only save and stop, so that the resumed run equals one that never paused."""
    allow_idle_epoch: bool = False
    """This epoch's batches are skipped on purpose, so it is no error if it makes no update."""
    handles_nonfinite: bool = False
    """A callback undoes updates that are not finite, as `Rollback` does, so none is skipped."""
    is_trial: bool = False
    """`check()` or `find_learning_rate()` makes this run, so a callback should upload nothing."""

    def __init__(self, triggers: Triggers | None = None) -> None:
        self.requests: set[str] = set()
        self._triggers = triggers
        self._at_end: list[Callable[[Ending], object]] = []

    def call_at_end(self, function: Callable[[Ending], object]) -> None:
        """Call it once, however `train()` ends, when the last save and the result are written.

        Of several, the one that was added last is called first. If one raises, a run that had no
        error is recorded as failed.
        """
        self._at_end.append(function)

    def _end(self, ending: Ending) -> None:
        functions, self._at_end = self._at_end, []
        with contextlib.ExitStack() as calls:  # all of them, even if one fails
            for function in functions:
                calls.callback(function, ending)

    @property
    def serving(self) -> str | None:
        """The stage that the loop itself has called between updates, such as "evaluate".

        It is `None` during an evaluation that a callback started.
        """
        return self._triggers.serving if self._triggers else None

    @property
    def is_training(self) -> bool:
        """Whether the run has resumed and not yet ended, so that `load` takes it back."""
        return self._triggers is not None and self._triggers.is_running

    @property
    def can_evaluate(self) -> bool:
        """Whether there is evaluation data, or an override of `evaluate` that needs none."""
        return self._triggers is not None and self._triggers.can_evaluate

    @property
    def due(self) -> list[str]:
        """The stages that the config's counts of updates call for after the latest one."""
        return self._triggers.due_by_count() if self._triggers else []

    @property
    def epoch_is_over(self) -> bool:
        """Whether the latest update was the last of its epoch, while what is due is served."""
        return self._triggers is not None and self._triggers.epoch in ("over", "counted")

    def __setattr__(self, name: str, value: Any) -> None:
        if not hasattr(Control, name) and name not in ("requests", "_triggers", "_at_end"):
            raise UserError(f"control has no flag {name!r}. {suggest(name, FLAGS)}")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"Control({', '.join(flag for flag in FLAGS if getattr(self, flag))})"
