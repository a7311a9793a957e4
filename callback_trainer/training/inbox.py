"""How the ranks come to agree on flags, signals and snapshots by the clock."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..distributed.comm import Ranks
from ..run.signals import Signals
from .control import FLAGS, Control, Ending
from .triggers import ENDINGS


class News(NamedTuple):
    """What the ranks have agreed on between two updates."""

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
        self.restart_clock()

    def restart_clock(self) -> None:
        self._next_snapshot = time.monotonic() + self._snapshot_seconds

    def has_news(self) -> bool:
        if self.control.requests or self._signals.received:
            return True
        return time.monotonic() >= self._next_snapshot

    def is_asked_to_stop(self) -> bool:
        """On any rank. The flag stays set."""
        return self._ranks.any("a request to stop", self.control.should_stop)

    def interrupts_evaluation(self) -> bool:
        return bool(self._signals.received and not self.signal) or self._peer_has_failed()

    def collect(self, is_writing: bool, has_late_numbers: bool) -> News:
        """Join this rank's news with the others', in one collective."""
        own = self.control.requests
        if time.monotonic() >= self._next_snapshot:
            own.add("snapshot")
            self.restart_clock()  # also if a callback skips it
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
        """After a load, drop the flags that were set before it. A wish to stop still holds."""
        self.control.requests &= but | ENDINGS
