"""One call of `step`, which an override may split into parts."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..errors import TrainingError


@dataclass(slots=True)
class _Piece:
    """A micro-batch, or a part of one."""

    batch: Any
    weight: float
    is_counted: bool = False


class MicroBatch:
    """One batch of a window. It counts once: with its whole weight, or with that of its parts."""

    def __init__(self, update: int, closes: bool) -> None:
        self.update = update
        """The number of the update that it is for."""
        self.closes = closes
        """Its window's update is still to follow, within this step."""
        self.has_asked_for_update = self._had_bare_backward = False
        self.last_loss: object = None
        """The loss that the base `step` is about to hand to `backward`."""
        self.examples_in_parts: int | None = None
        """Of the parts that went to `super().step()`, if any did."""
        self.is_in_part = False
        self._pieces: list[_Piece] = []  # the whole batch, and the parts that are under way
        self._weight_of_parts = self._counted = 0.0

    @property
    def batch(self) -> Any:
        """The batch, or the part of it, that is under way."""
        return self._pieces[-1].batch if self._pieces else None

    @property
    def weight(self) -> float:
        """Of the whole batch; 0 if it was skipped."""
        return self._pieces[0].weight if self._pieces else 0.0

    @property
    def counted_weight(self) -> float:
        """What it has added to its window's weight so far."""
        return self._counted

    def weigh(self, batch: Any, weight: float) -> None:
        self._pieces.append(_Piece(batch, weight))

    @contextlib.contextmanager
    def part(self) -> Iterator[None]:
        pieces, was_in_part = len(self._pieces), self.is_in_part
        self.is_in_part = True
        try:
            yield
        finally:
            self.is_in_part = was_in_part
            del self._pieces[pieces:]

    def note_part_for_super(self, examples: int) -> None:
        self.examples_in_parts = (self.examples_in_parts or 0) + examples

    def current_weight(self) -> float:
        if not self._pieces:
            raise TrainingError(
                "backward() was called before the batch's weight is known, which is after "
                "pre-step. Add the term in post-loss, or call backward() in step()."
            )
        return self._pieces[-1].weight

    def count(self) -> float:
        """The piece under way has made gradients. Returns what that adds to the window's weight."""
        whole, piece = self._pieces[0], self._pieces[-1]
        if piece is not whole and not piece.is_counted:
            self._weight_of_parts += piece.weight
        piece.is_counted = True
        before, self._counted = self._counted, self._weight_of_parts
        if whole.is_counted and whole.weight > self._counted:
            self._counted = whole.weight
        return self._counted - before

    def note_bare_backward(self) -> None:
        self._had_bare_backward = True

    def take_bare_backward(self) -> bool:
        had, self._had_bare_backward = self._had_bare_backward, False
        return had

    def note_early_request(self) -> None:
        """`optimizer_step` was called, and it is not this micro-batch that closes the window."""
        if not self.is_in_part:
            self.has_asked_for_update = True

    def note_update(self) -> None:
        self.closes = False

    def begin_another_count(self) -> None:
        self._weight_of_parts = self._counted = 0.0
        for piece in self._pieces:
            piece.is_counted = False

    def begin_another_update(self, update: int) -> None:
        self.begin_another_count()
        self.update, self.closes, self.has_asked_for_update = update, True, False
