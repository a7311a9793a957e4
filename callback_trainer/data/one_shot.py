"""An iterator as training data. It cannot start again, so what is not yet committed is kept."""

import collections
from collections.abc import Iterator
from typing import Any

from ..errors import TrainingError


class OneShot:
    """An iterator that can give the items of an unfinished update again."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items
        self._kept: collections.deque[Any] = collections.deque()
        self._first = 0
        """The position in the epoch of the first item that is kept."""
        self._is_broken = False

    def read_from(self, position: int) -> tuple[Iterator[Any], int]:
        """An iterator that starts at `position` or before, and where it starts."""
        if position < self._first or self._is_broken:
            raise TrainingError(
                "train_data is an iterator, which cannot give its examples again. Run the program "
                "again to resume from a checkpoint, or pass a dataset."
            )
        return self._read(), self._first

    def _read(self) -> Iterator[Any]:
        yield from list(self._kept)
        while True:
            try:
                item = next(self._items)
            except StopIteration:
                return
            except BaseException:
                self._is_broken = True  # a generator that has raised would pass for finished
                raise
            self._kept.append(item)
            yield item

    def release(self, position: int) -> None:
        while self._kept and self._first < position:
            self._kept.popleft()
            self._first += 1

    def begin_epoch(self) -> None:
        self._items, self._first = iter(self._items), 0
