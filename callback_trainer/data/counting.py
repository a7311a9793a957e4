"""How many examples a batch holds, in any layout, also after a callback has changed it."""

import math
import operator
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from .batches import are_plain_tensors

Shape = tuple[int, ...]
Shapes = dict[tuple[Any, ...], Shape]
"""The shape of each part of a batch, by the keys that lead to it."""
_ARRAYS, _SEQUENCES = (Tensor, np.ndarray), (list, tuple)
_MAX_DEPTH = 4


class Counted:
    """A batch whose number of examples is known, to count those in a changed copy of it."""

    __slots__ = ("_copy", "_is_flat", "_shapes", "examples")

    def __init__(self, batch: Any, examples: int | None) -> None:
        self.examples = guess_examples(batch) if examples is None else examples
        # The usual flat batch is measured only if it changes. Others could change deep inside.
        self._is_flat = are_plain_tensors(_parts_of(batch))
        self._copy = batch.copy() if type(batch) in (dict, list) else batch
        self._shapes = {} if self._is_flat else _shapes_of(batch, self.examples)

    def examples_in(self, batch: Any) -> int:
        """The same number, unless the axes that had that length have changed it."""
        if self._is_flat:
            if _has_same_parts(batch, self._copy):
                return self.examples
            self._shapes = self._shapes or _shapes_of(self._copy, self.examples)
        before, now = self._shapes, _shapes_of(batch, self.examples, like=self._shapes)
        if now == before:
            return self.examples
        pairs = [(old, now[key]) for key, old in before.items() if key in now]
        pairs = [(old, new) for old, new in pairs if self.examples in old]
        if not pairs:
            return self._examples_in_another_structure(now)
        # A part with several axes of that length is ambiguous, so it counts only if all are.
        clearest = [(old, new) for old, new in pairs if old.count(self.examples) == 1] or pairs
        changed = {self._length_now(old, new) for old, new in clearest} - {self.examples}
        return changed.pop() if len(changed) == 1 else self.examples

    def _length_now(self, old: Shape, new: Shape) -> int:
        axis = old.index(self.examples)
        if math.prod(old) == math.prod(new):  # only rearranged
            return self.examples
        if len(old) == len(new):
            return new[axis]
        return self.examples if self.examples in new or axis else new[0]

    def _examples_in_another_structure(self, now: Shapes) -> int:
        if any(self.examples in shape for shape in now.values()):
            return self.examples
        was_batch_first = all(shape[0] == self.examples for shape in self._shapes.values())
        leading = {shape[0] for shape in now.values()}
        return leading.pop() if was_batch_first and len(leading) == 1 else self.examples


def guess_examples(batch: Any) -> int:
    """For a batch that came ready-made: the length of its first array."""
    for shape in _shapes_of(batch, None).values():
        return shape[0]
    return len(batch) if isinstance(batch, _SEQUENCES) else 1


def _parts_of(batch: Any) -> Collection[Any]:
    kind = type(batch)
    return batch.values() if kind is dict else batch if kind in _SEQUENCES else (batch,)


def _has_same_parts(batch: Any, other: Any) -> bool:
    parts, others = _parts_of(batch), _parts_of(other)
    return len(parts) == len(others) and all(map(operator.is_, parts, others))


def _shapes_of(batch: Any, examples: int | None, like: Shapes | None = None) -> Shapes:
    shapes: Shapes = {}
    pending: list[tuple[tuple[Any, ...], Any]] = [((), batch)]
    for key, item in pending:
        if isinstance(item, _ARRAYS):
            if not getattr(item, "is_nested", False) and (shape := item.shape):
                shapes[key] = shape
        elif isinstance(item, _SEQUENCES):
            if _is_column(key, item, examples, like):
                shapes[key] = (len(item),)
            else:
                pending += [((*key, index), part) for index, part in enumerate(item)]
        elif len(key) < _MAX_DEPTH:
            fields = item if isinstance(item, dict | Mapping) else getattr(item, "__dict__", {})
            pending += [((*key, name), part) for name, part in fields.items()]
    return shapes


def _is_column(key: tuple[Any, ...], items: Any, examples: int | None, like: Shapes | None) -> bool:
    """Whether a list has an item for each example, as opposed to the fields of a batch."""
    if like is not None:
        return key in like and len(like[key]) == 1
    if len(items) != examples:
        return False
    # The whole batch may be (inputs, targets) with two examples in each.
    return bool(key) or not all(_has_axis(item, len(items)) for item in items)


def _has_axis(item: Any, length: int) -> bool:
    return any(length in shape for shape in _shapes_of(item, length).values())
