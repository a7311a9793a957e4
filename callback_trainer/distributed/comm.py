"""How the processes of a job agree on things, without touching the device."""

import contextlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from ..config.errors import ConfigError
from ..core.errors import UserError
from .groups import host_group
from .parcel import Parcel

T = TypeVar("T")
R = TypeVar("R")
_WIDTH = 24
_MOST_VALUES = 16  # the rest of a row is for the place and for `Ranks.join`
_FEW = 32
"""Up to this many ranks send each other their rows. More reduce them, to keep the size fixed."""
_CALL_EVERYWHERE = (
    "Call evaluate(), save() and the like on every process, or set a flag on trainer.control from "
    "any one."
)


class OutOfStep(UserError):
    """The processes are at different places, and would have waited for each other forever."""


class Reduced(NamedTuple):
    """The sum and the extremes of one number over all ranks."""

    sum: float
    max: float
    min: float

    @property
    def is_unanimous(self) -> bool:
        return self.max == self.min


def checksum(value: object) -> int:
    """A number by which ranks can compare plain values in a collective."""
    return zlib.crc32(repr(value).encode())


def all_gather_objects(value: T, group: Any) -> list[T]:
    """The bare collective, which does not check that all ranks are at the same place."""
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, Parcel(value), group=group)
    return values


class Ranks:
    """The processes of a job, with collectives on the host. With one process they cost nothing.

    Each method begins with a collective of fixed size that names its `place`, so that processes
    which have taken different paths get an error in place of a hang. Each `purpose` has a group
    of its own, so that two threads can run collectives at once.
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
        self.ranks_per_batch = tensor_parallel
        """So many neighbouring ranks read the same data, and compute each batch together."""
        self.data_rank, self.data_size = self.rank // tensor_parallel, self.size // tensor_parallel
        """Which share of the data this process reads, and how many shares there are."""
        self.speaks_for_data = self.rank % tensor_parallel == 0
        """True on one process of each share, so that a sum over those counts an example once."""
        self.is_main = self.rank == 0
        self.group = host_group(purpose) if self.size > 1 else None
        self.join: Callable[[Sequence[float]], list[Reduced]] | None = None
        """Replaces `reduce` for a sharded model, to take part first in other ranks' passes."""

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """On the main process: in the block, these collectives are those of a job of one."""
        size, group = self.size, self.group
        self.size, self.group = 1, None
        try:
            yield
        finally:
            self.size, self.group = size, group

    def reduce(self, values: Sequence[float]) -> list[Reduced]:
        """The bare collective, which does not check that all ranks are at the same place."""
        row = np.zeros(_WIDTH)
        row[: len(values)] = values
        try:
            columns = self._gather_rows(row) if self.size <= _FEW else self._reduce_rows(row)
        except RuntimeError as error:
            raise RuntimeError(
                f"Another process has ended, or has not come within timeout_minutes: {error}"
            ) from error
        return list(map(Reduced, *(column[: len(values)].tolist() for column in columns)))

    def _gather_rows(self, row: np.ndarray) -> tuple[np.ndarray, ...]:
        # As an all-to-all, which takes one round. gloo's all-gather goes round a ring.
        copies, rows = np.tile(row, (self.size, 1)), np.empty((self.size, _WIDTH))
        dist.all_to_all_single(torch.from_numpy(rows), torch.from_numpy(copies), group=self.group)
        return rows.sum(0), rows.max(0), rows.min(0)

    def _reduce_rows(self, row: np.ndarray) -> tuple[np.ndarray, ...]:
        extremes = np.stack([row, -row])
        work = dist.all_reduce(torch.from_numpy(row), group=self.group, async_op=True)
        dist.all_reduce(torch.from_numpy(extremes), dist.ReduceOp.MAX, group=self.group)
        work.wait()
        return row, extremes[0], -extremes[1]

    def tally(self, place: str, *values: float, advice: str | None = None) -> list[Reduced]:
        """The sum, maximum and minimum of each value.

        `advice` says what to do if some ranks are somewhere else.
        """
        if len(values) > _MOST_VALUES:
            raise UserError(f"At most {_MOST_VALUES} numbers can be summed at once. Use gather().")
        if self.size == 1:
            return [Reduced(value, value, value) for value in values]
        where, *tallies = (self.join or self.reduce)([checksum(place), *values])
        if not where.is_unanimous:
            places, advices = zip(*all_gather_objects((place, advice), self.group), strict=True)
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
        return all_gather_objects(value, self.group)

    def merge(self, place: str, value: T, combine: Callable[[list[T]], R]) -> R:
        """What the main process makes of all ranks' values. The others get only the result."""
        if self.size == 1:
            return combine([value])
        self.tally(place)
        values: Any = [None] * self.size if self.is_main else None
        dist.gather_object(Parcel(value), values, dst=0, group=self.group)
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
        own: Any = None
        if self.is_main:
            try:
                own = work()
            except UserError as error:
                own = error
        received: list[Any] = [None]
        if place is None or self.any(place, own is not None):
            dist.broadcast_object_list([Parcel(own)] if self.is_main else received, 0, self.group)
        result: T = own if self.is_main else received[0]
        if isinstance(result, UserError):
            raise result
        return result
