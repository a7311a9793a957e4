"""Tensors inside containers of any nesting."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any


def map_tensors(function: Callable[[Any], Any], batch: Any) -> Any:
    """A copy of the batch with `function` applied to everything that has a `to` method."""
    if isinstance(batch, Mapping):
        mapped: Any = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, value in batch.items():
            mapped[key] = map_tensors(function, value)
        return mapped
    if hasattr(batch, "to"):
        return function(batch)
    if isinstance(batch, tuple | list):
        items = [map_tensors(function, item) for item in batch]
        return batch._make(items) if hasattr(batch, "_make") else type(batch)(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        mapped = copy.copy(batch)
        for name in (field.name for field in dataclasses.fields(batch)):
            object.__setattr__(mapped, name, map_tensors(function, getattr(batch, name)))
        return mapped
    return batch
