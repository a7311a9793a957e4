"""A pass's outputs as transformers hands them over: NumPy arrays, padded to one shape."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from ..data.batches import IGNORED_LABEL
from ..tensors import map_tensors

WEIGHTS = "example_weights"
"""The one column that every batch has. It counts the examples, and weighs their losses."""


@dataclasses.dataclass
class EvaluationPass:
    """What one pass over a set is asked to keep, and in the end what it has found."""

    loss_only: bool = True
    ignore_keys: list[str] | None = None
    padding: int = IGNORED_LABEL
    """For predictions of unequal lengths."""
    found: dict[str, Any] = dataclasses.field(default_factory=dict)

    def finish(self, collected: Mapping[str, Any]) -> None:
        self.found = {
            name: _as_arrays(values, self.padding if name == "predictions" else IGNORED_LABEL)
            for name, values in collected.items()
        }

    @property
    def examples(self) -> int:
        return len(self.found.get(WEIGHTS, ()))

    def mean_loss(self) -> dict[str, float]:
        if "losses" not in self.found:
            return {}
        weights = self.found[WEIGHTS]
        counted = weights > 0  # a batch without labels has no finite loss
        if not counted.any():
            return {"loss": math.nan}
        return {"loss": float(np.average(self.found["losses"][counted], weights=weights[counted]))}

    def for_metrics(self, included: Collection[str]) -> Any:
        """`None` without predictions or without labels."""
        found = self.found
        if "predictions" not in found or "label_ids" not in found:
            return None
        losses = found.get("losses") if "loss" in included else None
        return transformers.EvalPrediction(
            found["predictions"], found["label_ids"], found.get("inputs"), losses
        )


def by_example(examples: int, weight: float, **outputs: Any) -> dict[str, Any]:
    """One batch's columns. A number that stands for the whole batch is repeated."""

    def spread(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(spread, value))
        return value.expand(examples) if isinstance(value, Tensor) and not value.dim() else value

    columns = {name: spread(value) for name, value in outputs.items() if value is not None}
    return columns | {WEIGHTS: torch.full((examples,), weight / examples, device="cpu")}


def logits_in(outputs: Any, ignored: Collection[str], has_loss: bool) -> Any:
    """All that the model gave besides its loss and its cache; one tensor if that is all."""
    if isinstance(outputs, Tensor):
        return outputs
    if isinstance(outputs, Mapping):
        values = [value for key, value in outputs.items() if key not in (*ignored, "loss")]
    else:
        values = list(outputs[1:] if has_loss else outputs)
    kept = tuple(value for value in values if isinstance(value, Tensor | tuple | list | Mapping))
    return kept[0] if len(kept) == 1 else kept


def speed_of(prefix: str, seconds: float, examples: int, steps: int) -> dict[str, float]:
    seconds = max(seconds, 1e-9)
    return {
        f"{prefix}_runtime": round(seconds, 4),
        f"{prefix}_samples_per_second": round(examples / seconds, 3),
        f"{prefix}_steps_per_second": round(steps / seconds, 3),
    }


def _as_arrays(values: Any, padding: int) -> Any:
    if isinstance(values, tuple):
        return tuple(_as_arrays(each, padding) for each in values)
    if isinstance(values, dict):
        return {key: _as_arrays(each, padding) for key, each in values.items()}
    if isinstance(values, list) and all(isinstance(row, Tensor) for row in values):
        values = _padded(values, padding)
    return map_tensors(_as_array, values)


def _as_array(tensor: Tensor) -> Any:
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy()


def _padded(rows: list[Tensor], padding: int) -> Tensor:
    shape = [max(sizes) for sizes in zip(*(row.shape for row in rows), strict=True)]
    joined = rows[0].new_full((len(rows), *shape), padding)
    for place, row in zip(joined, rows, strict=True):
        place[tuple(slice(size) for size in row.shape)] = row
    return joined
