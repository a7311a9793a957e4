"""Iterable data. It resumes through its own `state_dict` where it has one, else by replay."""

import collections
import copy
import itertools
import math
import zlib
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from ..checkpoint.errors import CheckpointError
from ..config.errors import ConfigError
from ..config.schema import TrainerConfig
from ..distributed.ranks import Ranks
from ..randomness import derive_seed, seeded
from .feed import END, Feed
from .loaders import PlainIterable
from .workers import worker_loader

_UNSET: Any = ...  # unlike object(), still itself after a deep copy


def has_own_iteration(loader: Any) -> bool:
    return type(loader).__iter__ is not DataLoader.__iter__


class StreamFeed(Feed):
    """Either every rank reads the same stream and keeps its turn, or each has a shard."""

    def __init__(self, loader: DataLoader[Any], split: str, config: TrainerConfig, ranks: Ranks):
        super().__init__(loader, split, config, ranks)
        # Workers, and loaders with their own __iter__, hand over whole batches.
        self._opaque = has_own_iteration(loader)
        self._whole = self._opaque or loader.num_workers > 0 or loader.batch_size is None
        self._size = 1 if self._whole else loader.batch_size or 1
        source: Any = loader if self._opaque else loader.dataset
        self._source: Any = source.source if isinstance(source, PlainIterable) else source
        if not self._opaque and loader.num_workers and self._source is not source:
            raise ConfigError("Each worker would repeat a plain iterable. Set num_workers to 0.")
        stateful = hasattr(self._source, "state_dict") and hasattr(self._source, "load_state_dict")
        self._stateful = stateful and (self._opaque or not loader.num_workers)
        self._sharding = config.iterable_sharding if ranks.size > 1 else "trainer"
        self._items: Iterator[Any] = iter(())
        self._offset = self._handed_out = 0  # items read, and items up to the latest batch
        self._ready: collections.deque[tuple[Any, int | None, int]] = collections.deque()
        self._state_before_ready = self._state_to_load = _UNSET
        self._replay_size = self._size
        self._ended = False

    def batches_per_epoch(self) -> int | None:
        if not isinstance(self._source, Sized) or self._sharding == "dataset":
            return None
        try:
            return (
                len(self.loader)
                if self._opaque
                else math.ceil(len(self._source) / (self.loader.batch_size or 1))
            )
        except TypeError:  # a loader around a dataset without a length
            return None

    def open(self, epoch: int) -> None:
        self.epoch, self._ended, self.known_empty = epoch, False, False
        state, self._state_to_load = self._state_to_load, _UNSET
        if state is not _UNSET:
            self._source.load_state_dict(state)
        self._state_before_ready = self._source_state() if state is _UNSET else state
        self._start()
        if state is _UNSET:
            self._replay()
        self._offset = self._handed_out = self.samples_done
        first = self._read()
        if first[0] is END and state is not _UNSET and not self.samples_done:
            self._start()  # the state was that of the last epoch's end
            first = self._read()
        if self._sharding == "auto":
            prints = self.ranks.exchange("stream", _fingerprint(first[0]))[0]
            self._sharding = "trainer" if len(set(prints)) == 1 else "dataset"
        self._ready.append(self._take_turn(first))

    def _start(self) -> None:
        if hasattr(self._source, "set_epoch"):
            self._source.set_epoch(self.epoch)
        seed = derive_seed(self.seed, self.split, self.epoch)
        source, loader = self._source, self.loader
        if loader.num_workers and not self._opaque:
            source = worker_loader(
                loader, seed, batch_size=loader.batch_size, drop_last=loader.drop_last
            )
        with seeded(seed):
            self._items = iter(source)
        self._offset = 0
        self._ready.clear()

    def _replay(self) -> None:
        while self._offset < self.samples_done:
            count = min(self._replay_size, self.samples_done - self._offset)
            with seeded(self._seed()):
                collections.deque(itertools.islice(self._items, count), maxlen=0)
            self._offset += count

    def _seed(self) -> int:
        return derive_seed(self.seed, self.split, self.epoch, self._offset)

    def _read(self, collate: bool = True) -> tuple[Any, int | None]:
        with seeded(self._seed()):
            items = list(itertools.islice(self._items, self._size))
            self._offset += len(items)
            if not items or (len(items) < self._size and self.loader.drop_last):
                return END, None
            if not self._whole:
                return self.loader.collate_fn(items) if collate else None, len(items)
            converted = self._opaque or self.loader.num_workers
            return items[0] if converted else self.loader.collate_fn(items[0]), None

    def _take_turn(
        self, first: tuple[Any, int | None] | None = None
    ) -> tuple[Any, int | None, int]:
        """Read one batch for each rank that shares the stream, and keep this rank's."""
        turns, mine = (self.ranks.size, self.ranks.rank) if self._sharding == "trainer" else (1, 0)
        read = [first if first and not turn else self._read(turn == mine) for turn in range(turns)]
        return *read[mine], self._offset

    def next(self) -> Any:
        batch, self.batch_samples, self._handed_out = (
            self._ready.popleft() if self._ready else self._take_turn()
        )
        self._state_before_ready = _UNSET
        return batch

    def commit(self, batches: int) -> None:
        self.samples_done = self._handed_out
        self._ended = not batches

    def at_end(self, look_ahead: bool) -> bool:
        if look_ahead and not self._ended:
            if not self._ready:
                self._state_before_ready = self._source_state()
                self._ready.append(self._take_turn())
            self._ended = not self.ranks.any("look ahead", self._ready[0][0] is not END)
        return self._ended

    def end_epoch(self) -> None:
        if self._ended and self._sharding == "trainer":
            lengths = self.ranks.exchange("stream length", self._offset)[0]
            if len(set(lengths)) > 1:
                raise ConfigError(
                    f"The {self.split} data was split as one stream, but its length differs "
                    "between processes. If it gives each its own shard, set "
                    "`iterable_sharding: dataset`."
                )
        super().end_epoch()

    def rewind(self) -> None:
        super().rewind()
        self._ready.clear()
        self.close()
        self._replay_size, self._state_to_load = self._size, _UNSET

    def close(self) -> None:
        if self.samples_done or self._ready:
            self._state_to_load = self._position_state()
        self._items, self._state_before_ready = iter(()), _UNSET
        self._ready.clear()

    def _source_state(self) -> Any:
        return copy.deepcopy(self._source.state_dict()) if self._stateful else _UNSET

    def _position_state(self) -> Any:
        known = [s for s in (self._state_to_load, self._state_before_ready) if s is not _UNSET]
        return known[0] if known else self._source_state()

    def _unit(self) -> list[int | None] | None:
        return [self.loader.batch_size, self.loader.num_workers] if self._whole else None

    def state_dict(self) -> dict[str, Any]:
        state = self._position_state()
        return {
            "samples_done": self.samples_done,
            "size": self._size,
            "unit": self._unit(),
            "shards": self.ranks.size if self._sharding == "dataset" else 1,
        } | ({} if state is _UNSET else {"dataset": state})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        shards = state.get("shards", 1)
        if state["samples_done"] and state.get("unit") != self._unit():
            raise CheckpointError(
                "The checkpoint counts its place in the iterable data in whole batches. Resume "
                "with the batch_size and num_workers that it was saved with."
            )
        if state["samples_done"] and shards not in (1, self.ranks.size):
            raise CheckpointError(
                f"The iterable data shards itself, and was saved within an epoch on {shards} "
                "processes. Resume on as many, or from a checkpoint at the end of an epoch."
            )
        self.samples_done, self._replay_size = state["samples_done"], state.get("size", self._size)
        self._state_to_load = state.get("dataset", _UNSET) if self._stateful else _UNSET


def _fingerprint(batch: Any, checksum: int = 0) -> int:
    if isinstance(batch, Mapping | tuple | list):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            checksum = _fingerprint(item, checksum)
        return checksum
    if isinstance(batch, torch.Tensor):
        batch = batch.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
    if isinstance(batch, np.ndarray):
        return zlib.crc32(batch.tobytes(), checksum)
    if isinstance(batch, str | bytes | int | float):
        return zlib.crc32(repr(batch).encode(), checksum)
    return _fingerprint(getattr(batch, "__dict__", "end"), checksum)
