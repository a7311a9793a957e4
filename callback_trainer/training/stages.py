"""The trainer as building and the loop see it. `Trainer` imports them, so they cannot name it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from .checkpointer.checkpointer import CheckpointStages
from .evaluator import EvaluationStages
from .overrides import Overrides
from .parts import Parts

Call = Callable[..., Any]


class Stages(CheckpointStages, EvaluationStages, Protocol):
    """The methods and attributes of `Trainer` that its own modules use."""

    _loop_parts: Parts
    _loop_session: Any
    """The `Run` that is under way, or `None`."""
    tokenizer: Any

    def loss(self, batch: Any) -> Tensor: ...
    def model_calls_per_batch(self) -> int | None: ...
    def parallelize(self, model: Any, mesh: Any) -> None: ...
    def init_weights(self, model: Any) -> None: ...
    def active_optimizers(self) -> Any: ...
    def optimizer_step(self) -> None: ...
    def log(self, metrics: dict[str, Any]) -> dict[str, Any]: ...
    def evaluate(self) -> dict[str, float]: ...
    def save(self) -> Path: ...
    def export(self) -> Path: ...
    def create_data(self, split: str) -> Any: ...
    def create_dataloader(self, dataset: Any, split: str) -> Any: ...
    def add_callback(self, event: Any) -> Any: ...
    def dump_config(self, path: Path) -> str: ...


def overrides_of(trainer: Stages) -> Overrides:
    """The record for the callbacks that the trainer has now."""
    parts = trainer._loop_parts
    if parts.overrides.plan is not trainer._callback_plan:
        parts.overrides = Overrides.of(type(trainer), trainer._callback_plan)
    return parts.overrides


def first_argument(args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> Any:
    return args[0] if args else kwargs.get(name, next(iter(kwargs.values()), None))
