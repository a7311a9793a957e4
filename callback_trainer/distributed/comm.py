"""How the processes of a job agree on things, without touching the device."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from ..config.errors import ConfigError
from ..core.errors import UserError
from .links import Links, link_up

T = TypeVar("T")
R = TypeVar("R")
_WIDTH = 24
_MOST_VALUES = 16  # the rest is for the place and the mediator
_FEW = 8
"""Up to this many ranks on one machine send each other their numbers directly."""
_CALL_EVERYWHERE = (
    "Call evaluate(), save() and the like on every process, or set a flag on trainer.control from "
    "any one."
)


class OutOfStep(UserError):
    """The processes are at different places, and would have waited for each other forever."""


class Tally(NamedTuple):
    """One number over all ranks."""

    sum: float
    max: float
    min: float

    @property
    def is_unanimous(self) -> bool:
        return self.max == self.min


def checksum(value: object) -> int:
    """A number by which ranks can compare plain values at a meeting."""
    return zlib.crc32(repr(value).encode())


@functools.cache
def _gloo_group(purpose: str, world: object) -> Any:
    return dist.new_group(backend="gloo")


@functools.cache
def _links_within(group: Any) -> Links | None:
    all_gather = functools.partial(_all_gather, group=group)
    return link_up(dist.get_rank(), dist.get_world_size(), all_gather)


def _all_gather(value: T, group: Any) -> list[T]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group=group)
    return values


@functools.cache
def _gloo_subgroup(size: int, world: object) -> Any:
    return dist.new_subgroups(size, backend="gloo")[0]


class Ranks:
    """Collectives on a gloo group of their own. With one process they cost nothing.

    Each begins with a meeting, which has a fixed size and names its place, so that processes
    which have taken different paths get an error in place of a hang. With `tensor_parallel`,
    so many neighbours form a tensor group, which works on one batch.
    """

    def __init__(self, purpose: str = "control", tensor_parallel: int = 1) -> None:
        connected = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if connected else 0
        self.size = dist.get_world_size() if connected else 1
        if self.size % tensor_parallel:
            raise ConfigError(
                f"tensor_parallel is {tensor_parallel}, but the number of processes is "
                f"{self.size}. Start a multiple of {tensor_parallel}, or lower tensor_parallel."
            )
        self.tensor_size = tensor_parallel
        self.data_rank, self.data_size = self.rank // tensor_parallel, self.size // tensor_parallel
        """Which share of the data this process reads, and how many shares there are."""
        self.speaks_for_data = self.rank % tensor_parallel == 0
        """True on one process of each share, so that a sum over those counts an example once."""
        self.is_main = self.rank == 0
        self.group = _gloo_group(purpose, dist.group.WORLD) if self.size > 1 else None
        self.links = _links_within(self.group) if 1 < self.size <= _FEW else None
        self.tensor_group = None
        if tensor_parallel > 1:
            self.tensor_group = _gloo_subgroup(tensor_parallel, dist.group.WORLD)
        self.mediator: Callable[[Sequence[float]], list[Tally]] | None = None
        """Holds the meeting in place of `meet`, and may help other ranks to get there first."""

    def meet(self, values: Sequence[float]) -> list[Tally]:
        """The bare meeting, which checks nothing."""
        row = np.zeros(_WIDTH)
        row[: len(values)] = values
        if self.links is not None:
            received = np.frombuffer(self.links.exchange(row.tobytes())).reshape(self.size, _WIDTH)
            columns = received.T[: len(values)].tolist()
            return [Tally(sum(column), max(column), min(column)) for column in columns]
        extremes = np.stack([row, -row])
        work = dist.all_reduce(torch.from_numpy(row), group=self.group, async_op=True)
        dist.all_reduce(torch.from_numpy(extremes), dist.ReduceOp.MAX, group=self.group)
        work.wait()
        tallies = map(Tally, row.tolist(), extremes[0].tolist(), (-extremes[1]).tolist())
        return list(tallies)[: len(values)]

    def tally(self, place: str, *values: float, advice: str | None = None) -> list[Tally]:
        """The sum, maximum and minimum of each value. Its size does not grow with the job.

        `advice` says what to do if some ranks are somewhere else.
        """
        if len(values) > _MOST_VALUES:
            raise UserError(f"A meeting carries {_MOST_VALUES} numbers at most. Use gather().")
        if self.size == 1:
            return [Tally(value, value, value) for value in values]
        where, *tallies = (self.mediator or self.meet)([checksum(place), *values])
        if not where.is_unanimous:
            places, advices = zip(*_all_gather((place, advice), self.group), strict=True)
            found = [f"rank {places.index(each)} at {each}" for each in dict.fromkeys(places)]
            advice = next(filter(None, advices), _CALL_EVERYWHERE)
            raise OutOfStep(f"The processes are out of step: {', '.join(found)}. {advice}")
        return tallies

    def any(self, place: str, flag: bool) -> bool:
        return bool(self.tally(place, flag)[0].max)

    def gather(self, place: str, value: T) -> list[T]:
        """Every rank's value, on every rank. For frequent use, `merge` is lighter."""
        if self.size == 1 or not self.any(place, value is not None):
            return [value] * self.size
        return _all_gather(value, self.group)

    def merge(self, place: str, value: T, combine: Callable[[list[T]], R]) -> R:
        """What the main process makes of all ranks' values. The others get only the result."""
        if self.size == 1:
            return combine([value])
        self.tally(place)
        values: Any = [None] * self.size if self.is_main else None
        dist.gather_object(value, values, dst=0, group=self.group)
        return self._share(lambda: combine(values))

    def on_each(self, place: str, work: Callable[[], T]) -> list[T]:
        """Every rank's result, on the main process. A `UserError` on one rank is raised on all."""
        if self.size == 1:
            return [work()]
        results: list[T] = []

        def keep(outcomes: list[Any]) -> None:
            if errors := [outcome for outcome in outcomes if isinstance(outcome, UserError)]:
                raise errors[0]
            results.extend(outcomes)

        try:
            outcome = work()
        except UserError as error:
            with contextlib.suppress(UserError):
                self.merge(place, error, keep)
            raise
        self.merge(place, outcome, keep)
        return results

    def on_main(self, place: str, work: Callable[[], T]) -> T:
        """The result of doing `work` on the main process alone."""
        return work() if self.size == 1 else self._share(work, place)

    def _share(self, work: Callable[[], T], place: str | None = None) -> T:
        """Hand the main process's result, or its `UserError`, to all."""
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome = [work()]
            except UserError as error:
                outcome = [error]
        own = outcome[0]
        if place is None or self.any(place, own is not None):
            dist.broadcast_object_list(outcome, 0, group=self.group)
        result: T = own if self.is_main else outcome[0]
        if isinstance(result, UserError):
            raise result
        return result
