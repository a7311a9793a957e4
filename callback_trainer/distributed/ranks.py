"""How the processes of a job agree on things, without touching the device."""

import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from ..core.errors import UserError

T = TypeVar("T")
Rows = list[list[float]]
_WIDTH = 12
_places: dict[float, str] = {}


class OutOfStep(UserError):
    """The processes are at different places, and would have waited for each other forever."""


@functools.cache
def place_tag(place: str) -> float:
    tag = float(zlib.crc32(place.encode()))
    _places[tag] = place
    return tag


@functools.cache
def _gloo_group(purpose: str, world: object) -> Any:
    return dist.new_group(backend="gloo")


class Ranks:
    """Collectives on a gloo group of their own. With one process they cost nothing.

    Every meeting has the same size and names its place, so that processes which have taken
    different paths get an error in place of a hang.
    """

    def __init__(self, purpose: str = "control") -> None:
        connected = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if connected else 0
        self.size = dist.get_world_size() if connected else 1
        self.data_rank, self.data_size = self.rank, self.size
        """Which share of the data this process reads, and how many shares there are."""
        self.is_main = self.rank == 0
        self.group = _gloo_group(purpose, dist.group.WORLD) if self.size > 1 else None
        self.mediator: Callable[[str, Sequence[float]], Rows] | None = None
        """Holds the meeting in place of `meet`, and may help other ranks to get there first."""

    def meet(self, place: str, values: Sequence[float]) -> Rows:
        """One row per rank: the tag of its place, then its values."""
        sent, received = np.zeros((2, self.size, _WIDTH))
        sent[:, : len(values) + 1] = (place_tag(place), *values)
        # One round of messages, where all_reduce and all_gather take several.
        dist.all_to_all_single(torch.from_numpy(received), torch.from_numpy(sent), group=self.group)
        rows: Rows = received.tolist()
        return rows

    def exchange(self, place: str, *values: float) -> Rows:
        """For each of the values, what every rank gave."""
        if self.size == 1:
            return [[value] for value in values]
        rows = (self.mediator or self.meet)(place, values)
        if any(row[0] != rows[0][0] for row in rows):
            where = [
                f"rank {r} at {_places.get(row[0], 'another stage')}" for r, row in enumerate(rows)
            ]
            raise OutOfStep(
                f"The processes are out of step: {', '.join(where)}. Call evaluate(), save() and "
                "the like on every process, or set a flag on trainer.control from any one."
            )
        return [[row[index + 1] for row in rows] for index in range(len(values))]

    def any(self, place: str, flag: bool) -> bool:
        return any(self.exchange(place, flag)[0])

    def gather(self, place: str, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        if not self.any(place, value is not None):
            return [value] * self.size
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def on_each(self, place: str, work: Callable[[], T]) -> list[T]:
        """Every rank's result. A `UserError` on one rank is raised on all."""
        try:
            outcome: Any = work()
        except UserError as error:
            self.gather(place, error)
            raise
        outcomes = self.gather(place, outcome)
        for other in outcomes:
            if isinstance(other, UserError):
                raise other
        return outcomes

    def on_main(self, place: str, work: Callable[[], T]) -> T:
        """The result of doing `work` on the main process alone."""
        result: Any = self.on_each(place, work if self.is_main else lambda: None)[0]
        return result  # type: ignore[no-any-return]
