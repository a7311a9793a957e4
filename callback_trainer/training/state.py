"""Where a run is, and what callbacks ask of it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ..core.errors import UserError, suggest

HISTORY_LIMIT = 10_000


@dataclass
class TrainerState:
    global_step: int = 0
    """Updates applied."""
    epoch: int = 0
    """Epochs completed, which is also the index of the current one."""
    samples_seen: int = 0
    skipped_updates: int = 0
    epoch_start_step: int = 0
    log_history: list[dict[str, Any]] = field(default_factory=list, repr=False)
    """The latest `HISTORY_LIMIT` records of metrics.jsonl."""
    best_metric: float | None = None
    best_step: int | None = None
    best_checkpoint: Path | None = None
    grad_norm_on_device: torch.Tensor | None = field(default=None, repr=False, compare=False)

    @property
    def grad_norm(self) -> float | None:
        """The latest gradient norm before clipping. It needs `max_grad_norm`, which may be inf."""
        return None if self.grad_norm_on_device is None else float(self.grad_norm_on_device)

    def remember(self, record: dict[str, Any]) -> None:
        """Add a record to the history, merged with any earlier one of its step."""
        history = self.log_history
        if history and history[-1].get("step") == record["step"]:
            history[-1] = history[-1] | record
        else:
            history.append(dict(record))
            del history[:-HISTORY_LIMIT]


FLAGS = {
    "should_log": "log",
    "should_evaluate": "evaluate",
    "should_export": "export",
    "should_save": "save",
    "should_end_epoch": "end_epoch",
    "should_stop": "stop",
    "should_pause": "pause",
}


def _flag(request: str) -> Any:
    def write(control: "Control", value: bool) -> None:
        (control.requests.add if value else control.requests.discard)(request)

    return property(lambda control: request in control.requests, write)


class Control:
    """Flags that any callback on any process can set. Each is served after the current update.

    `should_stop` ends the run as its last update would. `should_pause` only saves and stops,
    so that the resumed run equals one that never paused.
    """

    should_log: bool = _flag("log")
    should_evaluate: bool = _flag("evaluate")
    should_export: bool = _flag("export")
    should_save: bool = _flag("save")
    should_end_epoch: bool = _flag("end_epoch")
    should_stop: bool = _flag("stop")
    should_pause: bool = _flag("pause")

    def __init__(self) -> None:
        self.requests: set[str] = set()

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in FLAGS and name != "requests":
            raise UserError(f"control has no flag {name!r}. {suggest(name, FLAGS)}")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"Control({', '.join(flag for flag in FLAGS if getattr(self, flag))})"
