"""Where a trainer's state has come from, and so where its next `train()` goes on from."""

import enum
from pathlib import Path
from typing import Any


class _GoesOn(enum.Enum):
    AS_CONFIGURED = enum.auto()
    FROM_MEMORY = enum.auto()
    FROM_NEWEST_CHECKPOINT = enum.auto()


class Origin:
    def __init__(self) -> None:
        self._goes_on = _GoesOn.AS_CONFIGURED
        self.started_from: str | None = None
        """The checkpoint that `resume` named when this history began."""
        self.is_blank = True
        """Nothing has been trained or loaded."""
        self.has_had_run = self.has_best_weights = False
        self._verified: Path | None = None

    def note_progress(self) -> None:
        self._goes_on, self.is_blank = _GoesOn.FROM_MEMORY, False

    def note_loaded(self, started_from: str | None) -> None:
        self.note_progress()
        self.started_from, self.has_best_weights = started_from, False

    def note_training(self) -> None:
        self.has_had_run, self.has_best_weights, self.is_blank = True, False, False

    def note_weights_given(self) -> None:
        self.is_blank = self.has_best_weights = False

    def note_start(self, checkpoint: str) -> None:
        self.started_from = checkpoint

    def note_loaded_for_use(self) -> None:
        """`resume` has been honoured for an evaluation. Training still makes its own choice."""
        self._goes_on = _GoesOn.AS_CONFIGURED

    def note_best_weights(self) -> None:
        """They are no longer those that the optimizer's state belongs to."""
        self._goes_on, self.has_best_weights = _GoesOn.FROM_NEWEST_CHECKPOINT, True

    def resume_setting(self, configured: Any) -> Any:
        """`resume` as the next run is to take it; `None` to go on from memory."""
        if self._goes_on is _GoesOn.FROM_MEMORY:
            return None
        return configured if self._goes_on is _GoesOn.AS_CONFIGURED else "auto"

    def note_verified(self, path: Path) -> None:
        self._verified = path

    def take_verified(self, path: Path) -> bool:
        verified, self._verified = self._verified, None
        return verified == path
