"""A cheap digest of a column: an array, a list or a table with one row for each entry."""

import copy
import math
import os
import sys
import zlib
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

_MAX_VALUES = 2**18  # about as many numbers or bytes of a column are read
_MIN_ROWS, _MAX_ROWS = 16, 1024
_MIN_ENTRIES = 1024  # read from the middle of a long row
_FILE_BYTES = 4096  # read from each end of a file
_MAX_DEPTH = 6
_ROUNDING = 1e-5

Digest = list[float]
"""A checksum of what is exact, then a weighted sum and the norm of the floating-point numbers.

Those are kept apart since preprocessing rounds differently on other hardware or thread counts.
"""


def is_instance(value: Any, module: str, *names: str) -> bool:
    """`isinstance` for classes of a library that need not be imported."""
    classes = (getattr(sys.modules.get(module), name, None) for name in names)
    return isinstance(value, tuple(cls for cls in classes if cls is not None))


def is_column(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.layout is torch.strided and not value.is_nested and value.ndim > 0
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return (
        type(value) in (list, tuple, range)
        or is_instance(value, "datasets", "Dataset")
        or is_instance(value, "pandas", "DataFrame", "Series")
    )


def digest(column: Any, rows: int) -> Digest:
    """Of the first `rows` rows: all of them if they are small, else evenly spaced ones."""
    is_array = isinstance(column, torch.Tensor | np.ndarray)
    reader = _ValueReader(
        _MAX_VALUES if is_array else max(_MAX_VALUES // max(rows, 1), _MIN_ENTRIES)
    )
    reader.add(rows)
    if is_array:
        reader.add(column[:rows])
    elif rows:
        reader.add(_rows_at(column, [0]))
        count = min(max(_MAX_VALUES // reader.values, _MIN_ROWS), _MAX_ROWS)
        for row in _rows_at(column, _spread(rows, count).tolist()):
            reader.add(row)
    return reader.result()


def same_digest(one: Digest, other: Digest) -> bool:
    return one[0] == other[0] and abs(one[1] - other[1]) <= _ROUNDING * max(one[2], other[2])


def _spread(length: int, count: int) -> np.ndarray:
    """At most `count` positions from the first to the last."""
    return np.linspace(0, length - 1, min(length, count)).round().astype(np.int64)


def _rows_at(column: Any, positions: list[int]) -> list[Any]:
    if is_instance(column, "datasets", "Dataset"):
        stored = copy.copy(column)
        stored.set_format("arrow")  # as stored: nothing is decoded, and no transform runs
        return list(stored[positions].to_pylist())
    if is_instance(column, "pandas", "DataFrame", "Series"):
        return list(column.iloc[positions].to_numpy().tolist())
    return [column[position] for position in positions]


class _ValueReader:
    """A running digest of values of any nesting, with at most `entries` from each array."""

    def __init__(self, entries: int) -> None:
        self._entries = entries
        self.values = 0
        self._checksum = 0
        self._floats: list[Any] = [np.zeros(0)]

    def result(self) -> Digest:
        # arcsinh keeps a column of large numbers from hiding a change among small ones.
        floats = np.arcsinh(np.nan_to_num(np.concatenate(self._floats, dtype=np.float64), nan=-1.5))
        weights = np.random.RandomState(0).uniform(-1, 1, len(floats))
        weights += np.copysign(0.5, weights)
        return [self._checksum, float((floats * weights).sum()), math.sqrt((floats**2).sum())]

    def add(self, value: Any, depth: int = 0) -> None:
        if isinstance(value, torch.Tensor | np.ndarray | np.number | float):
            self._add_array(value if isinstance(value, torch.Tensor) else np.asarray(value), depth)
        elif isinstance(value, str | PurePath):
            self._add_text(str(value))
        elif isinstance(value, bytes):
            self._add_bytes(value[:_MAX_VALUES])
        elif isinstance(value, int | None):
            self._add_bytes(repr(value).encode())
        elif depth < _MAX_DEPTH and self.values < 4 * _MAX_VALUES:
            self._add_container(value, depth + 1)

    def _add_container(self, value: Any, depth: int) -> None:
        if not isinstance(value, Mapping | list | tuple) and not callable(value):
            value = getattr(value, "__dict__", None)
        if isinstance(value, Mapping):
            value = [value[key] for key in sorted(k for k in value if isinstance(k, str))]
        if not isinstance(value, list | tuple):
            return
        if {*map(type, value)} in ({int}, {float}):  # token ids, say: much quicker as an array
            self._add_array(np.asarray(value), depth)
        else:
            self._add_items(value, depth)

    def _add_items(self, items: Sequence[Any], depth: int) -> None:
        for item in items[:_MAX_ROWS]:
            self.add(item, depth)
        self._add_bytes(b";")

    def _add_array(self, array: Any, depth: int) -> None:
        if isinstance(array, torch.Tensor):
            if array.layout is not torch.strided or array.is_nested or array.is_meta:
                return
            array = array.detach().dequantize() if array.is_quantized else array.detach()
        self._add_bytes(repr(tuple(array.shape)).encode())
        if math.prod(array.shape) > self._entries:
            array = _sample(array, self._entries)
        if isinstance(array, torch.Tensor):
            array = array.cpu()
            array = (array.double() if array.is_floating_point() else array).numpy(force=True)
        if array.dtype.kind == "f":
            self._floats.append(array.ravel())
            self.values += array.size
        elif array.dtype.kind in "OUV":
            self._add_items(array.ravel()[_spread(array.size, _MAX_ROWS)].tolist(), depth)
        else:
            self._add_bytes(array.tobytes())

    def _add_text(self, text: str) -> None:
        """A path counts by the file that it names, so that the data can be moved."""
        is_path = os.sep in text and "\n" not in text and "\0" not in text
        if is_path and os.path.isfile(text) and os.access(text, os.R_OK):
            with open(text, "rb") as file:
                head, size = file.read(_FILE_BYTES), file.seek(0, os.SEEK_END)
                file.seek(max(size - _FILE_BYTES, 0))
                self._add_bytes(b"%d %b %b" % (size, head, file.read()))
            return
        if is_path and (os.path.isabs(text) or os.path.isdir(text)):
            text = os.path.basename(text)
        self._add_bytes(text[:_MAX_VALUES].encode(errors="replace"))

    def _add_bytes(self, data: bytes) -> None:
        self._checksum = zlib.crc32(b",", zlib.crc32(data, self._checksum))
        self.values += len(data) + 1


def _sample(array: Any, limit: int) -> Any:
    """Evenly spaced rows. Of a long one, a run of entries, which is one read from a disk."""
    row_size = math.prod(array.shape[1:])
    width = min(row_size, _MIN_ENTRIES)
    rows = _spread(len(array), min(limit // width, _MAX_ROWS))
    if width == row_size:
        return array[rows]
    middle = np.arange(width) + (row_size - width) // 2
    return array[(rows[:, None], *np.unravel_index(middle, array.shape[1:]))]
