"""Values that a subclass or a callback hands over: for the log, for metrics, for other ranks."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..distributed import collectives
from ..errors import TrainingError
from ..metrics.records import plain_record
from ..optimization.accumulator import Phase
from .parts import Parts


def write_record(parts: Parts, metrics: Mapping[str, Any]) -> None:
    record = plain_record({"step": parts.state.global_step, **metrics})
    parts.journal.add(record)
    parts.console.show_record(record)


def record(parts: Parts, name: str, value: Any) -> None:
    step = parts.accumulator.step
    if step is None or parts.accumulator.phase in (Phase.FINAL, Phase.APPLIED):
        parts.recorder.record(name, value, in_step=False, weight=None)
    else:
        weight = step.current_weight() if step.is_in_part else None
        parts.recorder.record(name, value, in_step=True, weight=weight)


def collect(parts: Parts, values: Mapping[str, Any]) -> None:
    scores = parts.recorder.scores
    if scores is None or not scores.is_in_batch:
        raise TrainingError(
            "collect() keeps values for compute_metrics(), so call it in eval_step(). In a loss "
            "that training uses too, call it only `if not self.training`."
        )
    for name, value in values.items():
        scores.collect(name, value)


def all_gather(parts: Parts, tensor: Tensor, is_training: bool) -> Tensor:
    if not isinstance(tensor, Tensor) or not tensor.dim():
        raise TrainingError("all_gather() joins rows of a tensor. For other values, use gather().")
    if parts.ranks.size == 1:
        return tensor
    if not is_training:
        return collectives.all_gather_in_evaluation(tensor, parts.ranks)
    accumulator = parts.accumulator
    return collectives.all_gather(tensor, parts.ranks, lambda: accumulator.window.reference or 1.0)
