"""`micro_batch_size`: running a batch in parts, and making those smaller when memory runs out."""

import copy
import dataclasses
import gc
import math
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ..errors import TrainingError


def split_rows(batch: Any, examples: int, size: int) -> list[Any]:
    """Parts of at most `size` examples, of a batch whose arrays have a row for each."""
    return [_rows(batch, examples, slice(at, at + size)) for at in range(0, examples, size)]


def _rows(item: Any, examples: int, rows: slice, is_field: bool = False) -> Any:
    if isinstance(item, Tensor | np.ndarray):
        if item.ndim and len(item) != examples:
            raise _cannot_split(f"an array of shape {tuple(item.shape)}", examples)
        return item[rows] if item.ndim else item
    if isinstance(item, Mapping):
        part: Any = copy.copy(item) if isinstance(item, MutableMapping) else {}
        for key, value in item.items():
            part[key] = _rows(value, examples, rows, is_field=True)
        return part
    if isinstance(item, list | tuple):
        # The whole batch may be (inputs, targets), with two examples in each.
        are_fields = not is_field and all(_has_length(each, examples) for each in item)
        if len(item) == examples and not are_fields and not hasattr(item, "_make"):
            return item[rows]
        fields = [_rows(each, examples, rows, is_field=True) for each in item]
        return item._make(fields) if hasattr(item, "_make") else type(item)(fields)
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        part = copy.copy(item)
        for name in (field.name for field in dataclasses.fields(item)):
            object.__setattr__(part, name, _rows(getattr(item, name), examples, rows, True))
        return part
    if isinstance(item, str | bytes | int | float | None):
        return item
    raise _cannot_split(f"a {type(item).__name__}", examples)


def _has_length(item: Any, length: int) -> bool:
    if isinstance(item, Tensor | np.ndarray):
        return item.shape[:1] == (length,)
    return isinstance(item, Mapping) or (isinstance(item, list | tuple) and len(item) == length)


def _cannot_split(what: str, examples: int) -> TrainingError:
    return TrainingError(
        f"micro_batch_size cannot split a batch of {examples} examples that holds {what}. Define "
        "split_batch(self, batch, size), which returns a list of parts, or lower batch_size."
    )


def is_out_of_memory(error: RuntimeError) -> bool:
    """Only CUDA has a class of error for it."""
    words = "out of memory", "can't allocate memory"
    return isinstance(error, torch.OutOfMemoryError) or any(w in str(error) for w in words)


class PartSize:
    """How many examples one kind of pass takes at a time, on this process."""

    def __init__(
        self, setting: int | Literal["auto"] | None, what: str, say: Callable[[str], None]
    ) -> None:
        self.is_auto = setting == "auto"
        self.size = setting if isinstance(setting, int) else None
        """`None` for whole batches."""
        self._what, self._say = what, say

    def shrink(self, error: RuntimeError, examples: int) -> bool:
        """After a pass over at most `examples` has failed: whether to try again with fewer."""
        tried = min(examples, self.size or examples)
        if not (self.is_auto and tried > 1 and is_out_of_memory(error)):
            return False
        self.size = math.ceil(tried / 2)
        self._say(f"Out of memory: {self._what} now takes {self.size} examples at a time.")
        return True

    def state_dict(self) -> int | None:
        return self.size if self.is_auto else None

    def load_state_dict(self, size: int | None) -> None:
        if self.is_auto:
            self.size = size


def free_memory() -> None:
    """Once the error is gone, whose traceback held the failed pass's tensors."""
    gc.collect()
    torch.cuda.empty_cache()
