"""Map-style parts as one map-style dataset, so that each process loads only its own batches."""

import contextlib
import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from ...randomness import derive_seed, preserved
from ..combinations import Combination, Zip
from ..fingerprint import Fingerprint
from ..indexed import IndexedSource, fetch, keys_of
from ..order import Batches, Order
from ..source import DataSource


def seed_of_pass(combination: Combination, seed: int, part: int, number: int) -> int:
    """Datasets share their seeds, so that zipped ones of one length stay aligned."""
    return derive_seed(seed, "pass", number, part if combination.has_loaders else 0)


class _Passes:
    """One part's items in an epoch, in which it may be read several times."""

    def __init__(self, combination: Combination, part: int, loader: DataLoader[Any], split: str):
        self._combination, self._part, self.loader = combination, part, loader
        self._order = Order(loader, split, processes=1)
        self.size = len(self._order)
        generator = self._order.generator
        # Taken now, since a worker seeds the generator anew if the dataset holds it too.
        self._sampler_seed = (
            generator.initial_seed() if isinstance(generator, torch.Generator) else 0
        )
        self._latest: tuple[tuple[int, int, int], Batches] | None = None

    def draw(self, epoch: int, seed: int, number: int) -> Batches:
        if self._latest is None or self._latest[0] != (epoch, seed, number):
            own_seed = seed_of_pass(self._combination, seed, self._part, number)
            with _reseeded(self._order.generator, derive_seed(self._sampler_seed, own_seed, epoch)):
                self._order.catch_up(epoch, own_seed)
                drawn = self._order.draw(epoch, own_seed)
            self._latest = (epoch, seed, number), self._order.batches(drawn, 0)
        return self._latest[1]

    def keys(self, epoch: int, seed: int, position: int) -> Any:
        number, index = divmod(position, self.size)
        return keys_of(self.loader, self.draw(epoch, seed, number), index)


@contextlib.contextmanager
def _reseeded(generator: Any, seed: int) -> Iterator[None]:
    """A sampler's generator gives each pass an order that does not depend on the earlier ones."""
    if not isinstance(generator, torch.Generator):
        yield
        return
    with preserved([generator]):
        generator.manual_seed(seed)
        yield


class CombinedDataset(Dataset[Any]):
    """The items of one epoch of a combination, in the order in which they come."""

    def __init__(
        self, combination: Combination, loaders: Sequence[DataLoader[Any]], split: str, seed: int
    ) -> None:
        self.combination, self._epoch, self._seed = combination, 0, seed
        self._parts = [_Passes(combination, *part, split) for part in enumerate(loaders)]
        self._counts: list[int] = []
        self._turns: Any = None
        """For a mix, each item's place among all items of the first part, the second, and so on."""
        self._lay_out()

    def _lay_out(self) -> None:
        counts = self.combination.counts([part.size for part in self._parts])
        if counts != self._counts and not isinstance(self.combination, Zip):
            weights = self.combination.weights
            times = [np.arange(n) * float(1 / w) for n, w in zip(counts, weights, strict=True)]
            self._turns = np.argsort(np.concatenate(times), kind="stable")
        self._counts = counts

    def arrange(self, epoch: int, seed: int) -> int:
        """Become that epoch. The result is a checksum of its order."""
        self._epoch, self._seed = epoch, seed
        firsts = [part.draw(epoch, seed, 0) for part in self._parts]
        for part, batches in zip(self._parts, firsts, strict=True):
            part.size = len(batches)  # a batch sampler's length may be an estimate
        self._lay_out()
        orders = [(batches.checksum(), batches.bounds[1], len(batches)) for batches in firsts]
        return zlib.crc32(repr([self.combination, orders]).encode())

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        for part in self._parts:
            if hasattr(part.loader.dataset, "set_epoch"):
                part.loader.dataset.set_epoch(epoch)

    def __len__(self) -> int:
        return self._counts[0] if self._turns is None else len(self._turns)

    def _keys(self, index: int) -> list[tuple[DataLoader[Any], Any]]:
        """What the item is made of: keys of every part for a zip, and of one for a mix."""
        position, parts = range(len(self))[index], self._parts
        if self._turns is not None:
            position, number = int(self._turns[position]), 0
            while position >= self._counts[number]:
                position, number = position - self._counts[number], number + 1
            parts = [parts[number]]
        return [(part.loader, part.keys(self._epoch, self._seed, position)) for part in parts]

    def __getitem__(self, index: int) -> Any:
        items = tuple(itertools.starmap(fetch, self._keys(index)))
        return items if self._turns is None else items[0]

    def examples_at(self, index: int) -> int | None:
        """In the batch that a combination of loaders has there, if its loader knows."""
        loader, keys = self._keys(index)[0]
        return None if loader.batch_sampler is None else len(keys)


class CombinedIndexedSource(IndexedSource):
    """The source of a `CombinedDataset`."""

    _arrangement = 0

    @property
    def _dataset(self) -> CombinedDataset:
        assert isinstance(self.loader.dataset, CombinedDataset)
        return self.loader.dataset

    def open(self, epoch: int) -> None:
        self._arrangement = self._dataset.arrange(epoch, self.seed)
        super().open(epoch)

    def order_checksum(self, count: int | None = None) -> int:
        return self._arrangement

    def next(self) -> Any:
        index, batch = self._next, super().next()
        if self._dataset.combination.has_loaders and index < self._count:
            self.batch_samples = self._dataset.examples_at(self._batches.bounds[index])
        return batch

    def continue_after_change(self, then: Fingerprint) -> None:
        # Rows that are appended to one part move the turns of all.
        DataSource.continue_after_change(self, then)
