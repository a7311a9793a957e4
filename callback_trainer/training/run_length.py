"""How many updates a run has, which the schedule goes by."""

import math
from collections.abc import Mapping
from typing import Any

from ..config.schema import TrainerConfig
from ..data.splits import Splits
from ..distributed.comm import Ranks
from .state import TrainerState


class RunLength:
    """The updates that the limits allow: those made, and those that the present data has left."""

    def __init__(
        self, config: TrainerConfig, state: TrainerState, data: Splits, ranks: Ranks
    ) -> None:
        self._config, self._state, self._data, self._ranks = config, state, data, ranks
        self._per_epoch: int | None = None
        """As it was when the latest epoch was opened."""
        self._offset = 0
        """How many more updates earlier epochs had than they would have now."""

    def steps_per_epoch(self) -> int | None:
        batches = self._data.train.batches_per_epoch() if self._data.train else None
        window = self._config.gradient_accumulation_steps * self._ranks.data_size
        return batches and math.ceil(batches / window)

    def total_steps(self) -> int | None:
        epochs, per_epoch = self._config.epoch_limit, self._per_epoch or self.steps_per_epoch()
        by_epochs = epochs and per_epoch and self._offset + epochs * per_epoch
        return min(filter(None, (self._config.max_steps, by_epochs)), default=None)

    def follow_data(self) -> None:
        """Once an epoch is open: its data, the batch size or the processes may be other ones."""
        per_epoch, state = self.steps_per_epoch(), self._state
        if per_epoch and self._per_epoch not in (None, per_epoch):
            left = self._ranks.on_main("the run's length", self._steps_left) or per_epoch
            self._offset = state.global_step + left - (state.epoch + 1) * per_epoch
        self._per_epoch = per_epoch

    def _steps_left(self) -> int:
        """In this epoch; 0 if the data cannot tell."""
        assert self._data.train is not None
        batches = self._data.train.batches_ahead()
        return math.ceil(batches / self._config.gradient_accumulation_steps)

    def state_dict(self) -> dict[str, Any]:
        return {"per_epoch": self._per_epoch, "offset": self._offset}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._per_epoch, self._offset = state["per_epoch"], state["offset"]
