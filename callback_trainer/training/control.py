"""What callbacks ask of the loop, and how the ranks come to agree on that."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..core.errors import UserError, suggest
from ..distributed.comm import Ranks
from ..run.signals import Signals
from .triggers import ENDINGS, Agenda, Epoch

FLAGS = {
    "should_log": "log",
    "should_evaluate": "evaluate",
    "should_export": "export",
    "should_save": "save",
    "should_snapshot": "snapshot",
    "should_end_epoch": "end_epoch",
    "should_stop": "stop",
    "should_pause": "pause",
}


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

    def __init__(self, agenda: Agenda | None = None) -> None:
        self.requests: set[str] = set()
        self._agenda = agenda
        self._at_end: list[Callable[[Ending], object]] = []

    def call_at_end(self, function: Callable[[Ending], object]) -> None:
        """Call it once, however `train()` ends, when the last save and the result are written.

        Of several, the one that was added last is called first.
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
        return self._agenda.serving if self._agenda else None

    @property
    def is_training(self) -> bool:
        """Whether the run has resumed and not yet ended, so that `load` takes it back."""
        return self._agenda is not None and self._agenda.is_running

    @property
    def can_evaluate(self) -> bool:
        """Whether there is evaluation data, or an override of `evaluate` that needs none."""
        return self._agenda is not None and self._agenda.can_evaluate

    @property
    def due(self) -> list[str]:
        """The stages that the config's counts of updates call for after the latest one."""
        return self._agenda.due_by_count() if self._agenda else []

    @property
    def epoch_is_over(self) -> bool:
        """Whether the latest update was the last of its epoch, while what is due is served."""
        return self._agenda is not None and self._agenda.epoch in (Epoch.OVER, Epoch.COUNTED)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in FLAGS and name not in ("allow_idle_epoch", "requests", "_agenda", "_at_end"):
            raise UserError(f"control has no flag {name!r}. {suggest(name, FLAGS)}")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"Control({', '.join(flag for flag in FLAGS if getattr(self, flag))})"


class News(NamedTuple):
    """What any rank had to say."""

    requests: set[str]
    is_writing: bool
    has_late_numbers: bool


class Inbox:
    """Flags, signals and the snapshot clock of this rank, until all ranks have heard of them."""

    def __init__(self, control: Control, ranks: Ranks) -> None:
        self.control, self._ranks = control, ranks
        self.signal = 0
        """The signal that the ranks have agreed to stop for."""
        self._signals = Signals()
        self._peer_has_failed: Callable[[], bool] = bool
        self._snapshot_seconds = self._next_snapshot = math.inf

    @contextlib.contextmanager
    def listening(self, peer_has_failed: Callable[[], bool]) -> Iterator[None]:
        self._signals, self.signal, self._peer_has_failed = Signals(), 0, peer_has_failed
        try:
            with self._signals.caught():
                yield
        finally:
            self._signals, self._peer_has_failed = Signals(), bool
            self.start_clock(None)

    @property
    def received(self) -> int:
        """The signal that has reached this rank, if any."""
        return self._signals.received

    def announce_end(self, ending: Ending) -> None:
        self.control._end(ending)

    def take_idle_permit(self) -> bool:
        """Whether a callback on this rank has allowed the epoch to make no update."""
        allowed, self.control.allow_idle_epoch = self.control.allow_idle_epoch, False
        return allowed

    def start_clock(self, minutes: float | None) -> None:
        self._snapshot_seconds = math.inf if minutes is None else 60 * minutes
        self.note_saved()

    def note_saved(self) -> None:
        self._next_snapshot = time.monotonic() + self._snapshot_seconds

    def has_news(self) -> bool:
        if self.control.requests or self._signals.received:
            return True
        return time.monotonic() >= self._next_snapshot

    def interrupts_evaluation(self) -> bool:
        return bool(self._signals.received and not self.signal) or self._peer_has_failed()

    def collect(self, is_writing: bool, has_late_numbers: bool) -> News:
        """One meeting carries all of it."""
        own = self.control.requests
        if time.monotonic() >= self._next_snapshot:
            own.add("snapshot")
            self.note_saved()  # also if a callback skips it
        flags = [request in own for request in FLAGS.values()]
        values = *flags, self._signals.received, is_writing, has_late_numbers
        *asked, signal, writing, late = (
            t.max for t in self._ranks.tally("between updates", *values)
        )
        own.clear()
        requests = {r for r, is_set in zip(FLAGS.values(), asked, strict=True) if is_set}
        if signal:
            self.signal = int(signal)
            requests.add("pause")
        return News(requests, bool(writing), bool(late))

    def withdraw_requests(self, but: frozenset[str] = frozenset()) -> None:
        """They were about a state that has been left. A wish to stop holds for any state."""
        self.control.requests &= but | ENDINGS
