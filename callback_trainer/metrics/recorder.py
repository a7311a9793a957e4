"""Where the losses and the numbers given to `record` wait for the log record of their step."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from ..distributed.comm import Ranks
from ..errors import TrainingError
from .meters import Meters, Totals, Value, as_value
from .scores import Scores

_RESERVED = frozenset({"step", "epoch", "loss", "learning_rate"})


class Recorder:
    """The losses and recorded numbers that are not logged yet."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.scores: Scores | None = None
        """Takes the numbers in place of the log, during an evaluation."""
        self._unlogged = Meters()
        self._late: Meters | None = None
        self._of_window: list[tuple[str, Value, float]] = []
        """Held until the update is made, since an error would have the window run again."""
        self._of_batch: list[tuple[str, Value]] = []
        """Held until the batch's weight is known."""

    def record(self, name: str, value: Any, *, in_step: bool, weight: float | None) -> None:
        """`weight` is that of a part of the step's batch, if one is under way."""
        if name in _RESERVED:
            raise TrainingError(f"The trainer logs {name!r} itself. Record under another name.")
        number = as_value(name, value)
        if self.scores is not None:
            self.scores.record(name, number)
        elif weight is not None:
            self._of_window.append((name, number, weight))
        elif in_step:
            self._of_batch.append((name, number))
        else:
            (self._unlogged if self._late is None else self._late).add_recorded(name, number, 0)

    @contextlib.contextmanager
    def diverted_to(self, scores: Scores) -> Iterator[Scores]:
        before, self.scores = self.scores, scores
        try:
            yield scores
        finally:
            self.scores = before

    def end_batch(self, weight: float) -> None:
        if self._of_batch:
            self._of_window += [(name, value, weight) for name, value in self._of_batch]
            self._of_batch = []

    def end_window(
        self, losses: Sequence[tuple[Tensor | float, float]] = (), weight: float = 0
    ) -> None:
        if losses and weight:
            self._unlogged.add_terms("loss", losses, weight)
        if self._of_window:
            for recorded in self._of_window:
                self._unlogged.add_recorded(*recorded)
            self._of_window = []

    def mark(self) -> tuple[int, int]:
        """A place in what the open window has recorded."""
        return len(self._of_window), len(self._of_batch)

    def go_back_to(self, mark: tuple[int, int]) -> None:
        del self._of_window[mark[0] :], self._of_batch[mark[1] :]

    def discard_window(self) -> None:
        self._of_window, self._of_batch = [], []

    def take_means(self) -> dict[str, float]:
        """Over all ranks, since they were last taken."""
        means, self._unlogged = self._unlogged.means(self._ranks), Meters()
        return means

    @contextlib.contextmanager
    def kept_on_error(self) -> Iterator[None]:
        """Means that were taken for a log that then fails come back for the next attempt."""
        before = self._unlogged
        try:
            yield
        except BaseException:
            self._unlogged = before
            raise

    # Numbers recorded after an update belong to that update, whose log may have been written.

    @contextlib.contextmanager
    def after_update(self) -> Iterator[None]:
        if self._late is not None:
            yield
            return
        self._late = Meters()
        try:
            yield
        finally:
            self._late = None

    def has_late(self) -> bool:
        return bool(self._late)

    def take_late(self) -> dict[str, float]:
        if self._late is None:
            return {}
        late, self._late = self._late, Meters()
        return late.means(self._ranks)

    def state_dict(self) -> Totals:
        return self._unlogged.totals(self._ranks)

    def load_state_dict(self, totals: Totals) -> None:
        self._unlogged = Meters(totals if self._ranks.is_main else None)
        self._late = None if self._late is None else Meters()
        self.discard_window()
