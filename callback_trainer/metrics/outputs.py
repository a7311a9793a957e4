"""Per-example values of many batches and processes, joined in the data's order."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..distributed.comm import Ranks
from ..errors import TrainingError
from ..tensors import map_tensors


class Outputs:
    """The values of many batches. A tensor or a list has an item for each example."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._parts: list[tuple[int, Any]] = []

    def add(self, batch_number: int, values: Any) -> set[int]:
        """Returns how many items each of its tensors and lists has."""
        on_host = self.on_host(values)
        self._parts.append((batch_number, on_host))
        return _lengths(on_host)

    def on_host(self, values: Any) -> Any:
        """A copy, which later changes in place do not reach."""
        if isinstance(values, Mapping):
            return {key: self.on_host(value) for key, value in values.items()}
        if isinstance(values, tuple):
            return _like(values, [self.on_host(value) for value in values])
        if isinstance(values, np.ndarray) and values.ndim:
            values = torch.tensor(values) if values.dtype.kind in "biufc" else values.tolist()
        if isinstance(values, list) or (isinstance(values, Tensor) and values.dim()):
            return map_tensors(_copy_to_host, values)
        found = "one number" if isinstance(values, Tensor) else f"a {type(values).__name__}"
        raise TrainingError(
            f"{self._source} gave {found} for a whole batch. Give a tensor or a list with one "
            "item per example, or a dict or a tuple of those."
        )

    def joined(self, ranks: Ranks) -> Any:
        """On every process. `None` if no process has any."""
        mine = self._parts if ranks.speaks_for_data else []
        parts = [part for of_rank in ranks.gather("outputs", mine) for part in of_rank]
        # The sort is stable, and batches were dealt out to the ranks in turn.
        parts.sort(key=lambda part: part[0])
        return self._join([values for _, values in parts]) if parts else None

    def _join(self, parts: Sequence[Any]) -> Any:
        first = parts[0]
        if any(_fields(part) != _fields(first) for part in parts):
            raise TrainingError(
                f"{self._source} gave other fields for some batches than for others. Give the "
                "same for each, and per-example items in a list, not a tuple."
            )
        if isinstance(first, dict):
            return {key: self._join([part[key] for part in parts]) for key in first}
        if isinstance(first, tuple):
            return _like(first, [self._join(column) for column in zip(*parts, strict=True)])
        if all(isinstance(part, Tensor) and part.shape[1:] == first.shape[1:] for part in parts):
            return torch.cat(list(parts))
        return [example for part in parts for example in part]


def _copy_to_host(item: Any) -> Any:
    return item.detach().to("cpu", copy=True) if isinstance(item, Tensor) else item.to("cpu")


def _lengths(values: Any) -> set[int]:
    if not isinstance(values, dict | tuple):
        return {len(values)}
    fields = values.values() if isinstance(values, dict) else values
    return {length for field in fields for length in _lengths(field)}


def _fields(values: Any) -> object:
    if isinstance(values, dict):
        return values.keys()
    return len(values) if isinstance(values, tuple) else None


def _like(original: Any, items: list[Any]) -> Any:
    return original._make(items) if hasattr(original, "_make") else tuple(items)
