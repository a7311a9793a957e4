"""Iterable data. It gets back to a place through its own `state_dict`, by replay, or by both."""

import collections
import copy
import itertools
import math
import zlib
from collections.abc import Iterator, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from ..checkpoint.errors import CheckpointError
from ..config.errors import ConfigError
from ..distributed.comm import Ranks
from ..randomness import derive_seed, seeded
from .fingerprint import Fingerprint
from .iteration import ManagedStream, PlainIterable, has_own_iteration
from .one_shot import OneShot
from .own_generators import Generators, generators_in, set_states, states_of
from .source import END, DataSource
from .workers import worker_loader


class Bookmark(NamedTuple):
    """The dataset's own state, as it was after `offset` items of the epoch."""

    state: Any
    offset: int


class Read(NamedTuple):
    """A batch, and how many examples went into it if that is known."""

    batch: Any
    examples: int | None = None


class StreamSource(DataSource):
    """The source of iterable data.

    Either every rank reads the same stream and keeps every n-th batch, or each has its own shard.
    """

    def __init__(
        self, loader: DataLoader[Any], split: str, seed: int, ranks: Ranks, sharding: str
    ) -> None:
        super().__init__(loader, split, seed, ranks)
        # Workers, and loaders with their own __iter__, hand over whole batches.
        self._opaque = has_own_iteration(loader)
        self._has_workers = loader.num_workers > 0 and not self._opaque
        self._whole = self._opaque or self._has_workers or loader.batch_size is None
        self._size = 1 if self._whole else loader.batch_size or 1
        source: Any = loader if self._opaque else loader.dataset
        is_plain = not self._opaque and (
            isinstance(source, PlainIterable) or not isinstance(source, IterableDataset)
        )
        self._source: Any = source.source if isinstance(source, PlainIterable) else source
        if self._has_workers and is_plain:
            raise ConfigError("Each worker would repeat a plain iterable. Set num_workers to 0.")
        self._stateful = _keeps_its_place(self._source)
        self._one_shot: OneShot | None = None
        if split == "train" and is_plain and isinstance(self._source, Iterator):
            self._one_shot = None if self._stateful else OneShot(self._source)
        self._sharding = sharding if ranks.data_size > 1 else "trainer"
        self._items: Iterator[Any] | None = None
        """`None` while the source is closed, and once the stream has ended."""
        self._offset = self._handed_out = 0  # items read, and items up to the latest batch
        self._ahead: tuple[Read, int] | None = None
        self._bookmark: Bookmark | None = None
        self._replay_size = self._size
        self._generators_at_start: dict[str, Any] | None = None
        """The states with which the stream's own generators began this epoch."""
        self._ended = False

    def batches_per_epoch(self) -> int | None:
        if not isinstance(self._source, Sized) or self._sharding == "dataset":
            return None
        try:
            length = len(self._source)
        except TypeError:  # a loader around a dataset without a length
            return None
        size = 1 if self._opaque else self.loader.batch_size or 1
        drops = self.loader.drop_last
        return self._whole_rounds(length // size if drops else math.ceil(length / size))

    def open(self, epoch: int) -> None:
        self.epoch, self._ended = epoch, False
        if self._generators_at_start is None:
            self._generators_at_start = states_of(self._generators())
        set_states(self._generators(), self._generators_at_start)
        bookmark = self._bookmark
        if bookmark is not None:
            self._source.load_state_dict(copy.deepcopy(bookmark.state))
        elif self._stateful and not self.samples_done:
            self._bookmark = self._bookmark_at_start()
        self._start(bookmark.offset if bookmark else 0)
        self._replay()
        first = self._read()
        if first.batch is END and bookmark and not self.samples_done:
            self._bookmark = self._bookmark_at_start()
            self._start(0)  # the state was that of the last epoch's end
            first = self._read()
        if self._sharding == "auto":
            (prints,) = self.ranks.tally("stream", _checksum(first.batch))
            self._sharding = "trainer" if prints.is_unanimous else "dataset"
        self._handed_out = self.samples_done
        self._ahead = self._take_turn(first)

    def _generators(self) -> Generators:
        """Those that must go back too, if the epoch is to give the same examples again."""
        is_read_again = self.split == "train" and not self._stateful and self._one_shot is None
        return generators_in(self._source) if is_read_again else {}

    def _start(self, offset: int) -> None:
        if hasattr(self._source, "set_epoch"):
            self._source.set_epoch(self.epoch)
        if self._one_shot is not None:
            self._items, self._offset = self._one_shot.read_from(self.samples_done)
            return
        seed = derive_seed(self.seed, self.split, self.epoch)
        source, loader = self._source, self.loader
        if self._has_workers:
            source = worker_loader(
                loader,
                seed,
                _Counting(loader),
                batch_size=loader.batch_size,
                drop_last=loader.drop_last,
            )
        with seeded(seed):
            self._items, self._offset = iter(source), offset
        if self._has_workers and loader.num_workers > 1 and not self.samples_done:
            self._items = _unless_repeated(self._items, loader.num_workers, self.split)

    def _replay(self) -> None:
        while self._items is not None and self._offset < self.samples_done:
            count = min(self._replay_size, self.samples_done - self._offset)
            with seeded(self._seed()):
                collections.deque(itertools.islice(self._items, count), maxlen=0)
            self._offset += count
            if self._one_shot is not None:
                self._one_shot.release(self._offset)

    def _seed(self) -> int:
        return derive_seed(self.seed, self.split, self.epoch, self._offset)

    def _read(self, collate: bool = True) -> Read:
        # `_items` is set again only if more may follow. After an error or the end, the
        # stream's own state no longer tells where to go on.
        stream, self._items = self._items, None
        if stream is None:
            return Read(END)
        with seeded(self._seed()):
            items = list(itertools.islice(stream, self._size))
            self._offset += len(items)
            if len(items) == self._size:
                self._items = stream
            elif not items or self.loader.drop_last:
                return Read(END)
            if self._has_workers:
                return Read(*items[0])
            if self._whole:
                return Read(items[0] if self._opaque else self.loader.collate_fn(items[0]))
            return Read(self.loader.collate_fn(items) if collate else None, len(items))

    def _take_turn(self, first: Read | None = None) -> tuple[Read, int]:
        """Read a batch for each rank that shares the stream. Gives this rank's, and the offset."""
        shared = self._sharding == "trainer"
        turns, mine = (self.ranks.data_size, self.ranks.data_rank) if shared else (1, 0)
        reads = [] if first is None else [first]
        reads += [self._read(collate=turn == mine) for turn in range(len(reads), turns)]
        if self.loader.drop_last:
            some_lack = any(read.batch is END for read in reads)
            if some_lack if shared else self.ranks.any("drop_last", some_lack):
                self._items = None
                return Read(END), self._offset
        return reads[mine], self._offset

    def order_checksum(self) -> int:
        """Of the batch that comes next, once the source has been opened."""
        assert self._ahead is not None
        return _checksum(self._ahead[0].batch)

    def next(self) -> Any:
        ahead, self._ahead = self._ahead, None
        (batch, self.batch_samples), self._handed_out = ahead or self._take_turn()
        return batch

    def commit(self, batches: int) -> None:
        self.samples_done = self._handed_out
        if self._one_shot is not None:
            self._one_shot.release(self.samples_done)

    def at_end(self, look_ahead: bool) -> bool:
        if look_ahead and not self._ended:
            if self._ahead is None:
                self._move_bookmark()
                self._ahead = self._take_turn()
            self._ended = not self.ranks.any("look ahead", self._ahead[0].batch is not END)
        return self._ended

    def end_epoch(self) -> None:
        if self._ended and self._sharding == "trainer":
            (lengths,) = self.ranks.tally("stream length", self._offset)
            if not lengths.is_unanimous:
                raise ConfigError(
                    f"The {self.split} data was split as one stream, but its length differs "
                    "between processes. If it gives each its own shard, set "
                    "`iterable_sharding: dataset`."
                )
        self.rewind()

    def rewind(self) -> None:
        self.samples_done, self._replay_size = 0, self._size
        self._items = self._ahead = self._bookmark = self._generators_at_start = None
        if self._one_shot is not None:
            self._one_shot.begin_epoch()

    def close(self) -> None:
        self._move_bookmark()
        self._items = self._ahead = None

    def continue_after_change(self, then: Fingerprint) -> None:
        super().continue_after_change(then)
        self._bookmark = None  # the state of other data

    def _move_bookmark(self) -> None:
        """To the source's place, if the dataset is there now. Else the rest is replayed."""
        # Workers read copies of the dataset, which itself stays at the start of the epoch.
        follows = self._stateful and not self._has_workers
        if follows and self._items is not None and self._offset == self.samples_done:
            self._bookmark = Bookmark(self._source_state(), self._offset)

    def _bookmark_at_start(self) -> Bookmark:
        # A `datasets` stream reports where its last pass ended, but starts anew without a state.
        starts_anew = _is_of_datasets(self._source) or isinstance(self._source, ManagedStream)
        return Bookmark({} if starts_anew else self._source_state(), 0)

    def _source_state(self) -> Any:
        return copy.deepcopy(self._source.state_dict())

    def _unit(self) -> list[int | None] | None:
        return [self.loader.batch_size, self.loader.num_workers] if self._whole else None

    def state_dict(self) -> dict[str, Any]:
        self._move_bookmark()
        state = {
            "samples_done": self.samples_done,
            "size": self._size,
            "unit": self._unit(),
            "shards": self.ranks.data_size if self._sharding == "dataset" else 1,
            "dataset_generators": self._generators_at_start or states_of(self._generators()),
        }
        if self._bookmark is not None:
            return state | {"dataset": self._bookmark.state, "offset": self._bookmark.offset}
        if self._stateful and not self.samples_done:
            return state | {"dataset": self._bookmark_at_start().state, "offset": 0}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        shards = state.get("shards", 1)
        if state["samples_done"] and state.get("unit") != self._unit():
            raise CheckpointError(
                "The checkpoint counts its place in the iterable data in whole batches. Resume "
                "with the batch_size and num_workers that it was saved with."
            )
        if state["samples_done"] and shards not in (1, self.ranks.data_size):
            raise CheckpointError(
                f"The iterable data shards itself, and was saved within an epoch on {shards} "
                "processes. Resume on as many, or from a checkpoint at the end of an epoch."
            )
        self.samples_done, self._replay_size = state["samples_done"], state.get("size", self._size)
        self._items = self._ahead = self._bookmark = None
        if self._stateful and "dataset" in state:
            self._bookmark = Bookmark(state["dataset"], state.get("offset", self.samples_done))
        # A shard that is new would get the generators of another, and give the same examples.
        is_alike = shards == self.ranks.data_size or (shards == 1 and self._sharding != "dataset")
        generators = state.get("dataset_generators", {}) if is_alike else {}
        set_states(self._generators(), generators)
        # An epoch that is still to begin starts from what pre-epoch leaves.
        self._generators_at_start = generators if generators and self.samples_done else None


class _Counting:
    """Collates in a worker, and sends the number of examples along with the batch."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._collate, self._is_batched = loader.collate_fn, loader.batch_size is not None

    def __call__(self, examples: Any) -> tuple[Any, int | None]:
        count = len(examples) if self._is_batched else None
        return self._collate(examples), count


def _unless_repeated(batches: Iterator[Any], workers: int, split: str) -> Iterator[Any]:
    """The same batches, after a check that the workers, which take turns, give different ones."""
    head = list(itertools.islice(batches, workers + 2))
    sums = [_checksum(batch) for batch in head]
    first, second = set(sums[:workers]), set(sums[workers:])
    # If the second round is like the first as well, the examples themselves are all alike.
    if len(sums) >= workers and len(first) == 1 and len(second) <= 1 and first != second:
        raise ConfigError(
            f"Each of the {workers} loader workers gives the same batches of the {split} data, so "
            "every example would come that many times. Set num_workers to 1, or let __iter__ "
            "take its share by torch.utils.data.get_worker_info()."
        )
    return itertools.chain(head, batches)


def _keeps_its_place(source: Any) -> bool:
    has_state = hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
    return has_state and not _has_shuffle_buffer(source)


def _has_shuffle_buffer(stream: Any) -> bool:
    """The state of a `datasets` stream leaves out the examples that wait in such a buffer."""
    if type(stream).__name__ == "BufferShuffledExamplesIterable":
        return True
    values = getattr(stream, "__dict__", {}).values()
    parts = [part for value in values for part in (value if type(value) is list else [value])]
    return any(_has_shuffle_buffer(part) for part in parts if _is_of_datasets(part))


def _is_of_datasets(stream: Any) -> bool:
    return type(stream).__module__ == "datasets.iterable_dataset"


def _checksum(batch: Any, checksum: int = 0) -> int:
    if isinstance(batch, Mapping | tuple | list):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            checksum = _checksum(item, checksum)
        return checksum
    if isinstance(batch, torch.Tensor):
        batch = batch.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
    if isinstance(batch, np.ndarray):
        return zlib.crc32(batch.tobytes(), checksum)
    if isinstance(batch, str | bytes | int | float):
        return zlib.crc32(repr(batch).encode(), checksum)
    return _checksum(getattr(batch, "__dict__", "end"), checksum)
