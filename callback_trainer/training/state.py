"""Where a run is."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ..metrics.history import History

_SAVED = (
    "global_step",
    "epoch",
    "samples_seen",
    "skipped_updates",
    "epoch_start_step",
    "best_metric",
    "best_step",
    "scores_since",
)


@dataclass
class TrainerState:
    """The counters and records of a run, as `trainer.state` and the result of `train()`."""

    global_step: int = 0
    """Updates applied."""
    epoch: int = 0
    """Epochs completed, which is also the index of the current one."""
    samples_seen: int = 0
    """Examples taken for training, over all processes."""
    skipped_updates: int = 0
    """Updates left out for a `Skip`, gradients that are not finite or a window without weight."""
    epoch_start_step: int = 0
    """`global_step` as it was when the current epoch began."""
    log_history: list[dict[str, Any]] = field(default_factory=list, repr=False)
    """The latest 10,000 records of metrics.jsonl."""
    best_metric: float | None = None
    """The best value of `metric_for_best` so far."""
    best_step: int | None = None
    """The update after which it was reached."""
    best_checkpoint: Path | None = None
    """The checkpoint of that update, once it is durable."""
    grad_norm_on_device: torch.Tensor | None = field(default=None, repr=False, compare=False)
    """`grad_norm` as a tensor, which can be used without waiting for the device."""
    eval_set: str | None = field(default=None, repr=False, compare=False)
    """The name of the set that is being scored, if `eval_data` is a dict."""
    scores_since: int = field(default=0, repr=False)
    """The step at which the evaluation data last changed. Earlier scores do not compare."""

    @property
    def grad_norm(self) -> float | None:
        """The latest gradient norm before clipping. It needs `max_grad_norm`, which may be inf."""
        return None if self.grad_norm_on_device is None else float(self.grad_norm_on_device)

    @property
    def history(self) -> History:
        """What is behind `log_history`. `history.last()` is the latest record."""
        return self._history

    def _get_log_history(self) -> list[dict[str, Any]]:
        return self._history.records()

    def _set_log_history(self, records: list[dict[str, Any]]) -> None:
        if hasattr(self, "_history"):
            self._history.records()[:] = records
        else:
            self._history: History = History(records)

    def count_samples(self, samples: int) -> None:
        self.samples_seen += samples

    def count_window(self, applied: bool) -> None:
        if applied:
            self.global_step += 1
        else:
            self.skipped_updates += 1

    def count_epoch(self) -> None:
        self.epoch, self.epoch_start_step = self.epoch + 1, self.global_step

    def state_dict(self) -> dict[str, Any]:
        """The counters, as a checkpoint holds them."""
        return {key: getattr(self, key) for key in _SAVED} | {"grad_norm": self.grad_norm}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        vars(self).update({key: state[key] for key in _SAVED})
        norm = state.get("grad_norm")
        self.grad_norm_on_device = None if norm is None else torch.tensor(norm, dtype=torch.float64)


# It stays a field for the constructor and asdict(), yet a resume need not parse 10,000 records.
TrainerState.log_history = property(TrainerState._get_log_history, TrainerState._set_log_history)  # type: ignore[assignment]
