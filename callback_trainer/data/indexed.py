"""Map-style data. Its position is a count of examples, so resuming reloads none."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from ..config.errors import ConfigError
from ..distributed.comm import Ranks
from ..randomness import derive_seed, random_state, same_random_state, seeded
from .batches import quick_collate, to_device
from .order import Batches, Order
from .source import END, DataSource
from .workers import SeededKeys, worker_loader

# Seeding costs more than a small batch. Data that has drawn no random number in this many
# batches is fetched without; if it draws later, it uses the run's generators, which are saved.
_BATCHES_WATCHED = 8


class IndexedSource(DataSource):
    def __init__(
        self,
        loader: DataLoader[Any],
        split: str,
        seed: int,
        ranks: Ranks,
        warn: Callable[[str], None],
    ) -> None:
        super().__init__(loader, split, seed, ranks)
        self._order, self._warn = Order(loader, split, ranks.data_size), warn
        self._saved_order: int | None = None  # the fingerprint that a loaded place refers to
        self._tensors = _plain_tensors(loader)
        self._drawn: tuple[int, Any] | None = None
        self._generator_state: torch.Tensor | None = None  # before this epoch was drawn
        self._batches = Batches([], [0])
        self._next = self._done = self._count = 0
        self._quiet_batches: int | None = 0  # None once the data has drawn
        self._jobs = _Jobs()
        self._workers: DataLoader[Any] | None = None
        self._from_workers: Iterator[Any] | None = None

    def batches_per_epoch(self) -> int:
        return self._whole_rounds(len(self._order))

    def open(self, epoch: int) -> None:
        self.epoch = epoch
        if self._drawn is None or self._drawn[0] != epoch:
            self._order.catch_up(epoch, self.seed)
            self._generator_state = self._sampler_state()
            self._drawn = epoch, self._order.draw(epoch, self.seed)
        if hasattr(self.loader.dataset, "set_epoch"):
            self.loader.dataset.set_epoch(epoch)
        self._batches = self._order.batches(self._drawn[1], self.samples_done)
        self._check_order()
        self._next, self._done = self.ranks.data_rank, 0
        self._count = self._whole_rounds(len(self._batches))
        self.known_empty = self._next >= self._count
        if self.loader.num_workers and self._tensors is None:
            self._start_workers()

    def _check_order(self) -> None:
        saved, self._saved_order = self._saved_order, None
        if saved is not None and saved != self._batches.fingerprint():
            self._warn(
                f"The order of the {self.split} data is not the one that was saved, so some "
                "examples of this epoch will come twice and some not at all. Keep the data as it "
                "is, and let the sampler's order depend on set_epoch() alone."
            )
        if self.ranks.size == 1:
            return
        (orders,) = self.ranks.tally("order", self._batches.fingerprint())
        if not orders.is_unanimous:
            raise ConfigError(
                f"The {self.split} data or its sampler differs between processes, so it cannot be "
                "sharded. Give every process the same data, and seed the sampler."
            )

    def _start_workers(self) -> None:
        mine = range(self._next, self._count, self.ranks.data_size)
        self._jobs.source = (SeededKeys(self._seed(index), self._keys(index)) for index in mine)
        if self._workers is None:
            batched = self.loader.batch_sampler is not None
            order = (
                {"batch_sampler": self._jobs}
                if batched
                else {"sampler": self._jobs, "batch_size": None}
            )
            self._workers = worker_loader(
                self.loader,
                self.seed,
                self.loader.collate_fn,
                persistent_workers=self.loader.persistent_workers,
                **order,
            )
        self._from_workers = iter(self._workers)

    def next(self) -> Any:
        index, batches = self._next, self._batches
        if index >= self._count:
            return END
        self._next += self.ranks.data_size
        self.known_empty = self._next >= self._count
        if self._tensors is not None:
            rows = torch.as_tensor(batches.keys[batches.bounds[index] : batches.bounds[index + 1]])
            self.batch_samples = rows.shape[0]
            return self._select(rows)
        keys = self._keys(index)
        self.batch_samples = None if self.loader.batch_sampler is None else len(keys)
        if self._from_workers is not None:
            return next(self._from_workers)
        if self._quiet_batches == _BATCHES_WATCHED:
            return self._fetch(keys)
        with seeded(self._seed(index)):
            if self._quiet_batches is None:
                return self._fetch(keys)
            before, batch = random_state(), self._fetch(keys)
            quiet = same_random_state(before, random_state())
            self._quiet_batches = self._quiet_batches + 1 if quiet else None
            return batch

    def _keys(self, index: int) -> Any:
        batches = self._batches
        keys = batches.keys[batches.bounds[index] : batches.bounds[index + 1]]
        keys = keys if isinstance(keys, list) else keys.tolist()
        return keys[0] if self.loader.batch_sampler is None else keys

    def _seed(self, index: int) -> int:
        return derive_seed(self.seed, self.split, self.epoch, self._batches.bounds[index])

    def _fetch(self, keys: Any) -> Any:
        dataset: Any = self.loader.dataset
        if self.loader.batch_sampler is None:
            return self.loader.collate_fn(dataset[keys])
        fetch_many = getattr(dataset, "__getitems__", None)
        samples = fetch_many(keys) if fetch_many else [dataset[key] for key in keys]
        collate = self.loader.collate_fn
        return quick_collate(samples) if collate is default_collate else collate(samples)

    def _select(self, rows: torch.Tensor) -> list[torch.Tensor]:
        assert self._tensors is not None
        dataset, subset = self._tensors
        rows = rows if subset is None else subset[rows]
        return [
            t.index_select(0, rows if t.is_cpu else to_device(rows, t.device))
            for t in dataset.tensors
        ]

    def batches_ahead(self) -> int:
        return len(range(self._next, self._count, self.ranks.data_size))

    def commit(self, batches: int) -> None:
        self._done += batches
        self.samples_done = min(self._batches.bounds[self._done], len(self._batches.keys))

    def at_end(self, look_ahead: bool) -> bool:
        return self._done >= self._count

    def rewind(self) -> None:
        self.samples_done = 0
        self._drawn = self._from_workers = self._saved_order = None

    def close(self) -> None:
        self._workers = self._from_workers = None
        self._jobs.source = iter(())

    def _sampler_state(self) -> torch.Tensor | None:
        generator = self._order.generator
        return generator.get_state() if isinstance(generator, torch.Generator) else None

    def state_dict(self) -> dict[str, Any]:
        return {
            "samples_done": self.samples_done,
            "quiet_batches": self._quiet_batches,
            "order": self._batches.fingerprint() if self._drawn else self._saved_order,
            "generator": self._generator_state if self._drawn else self._sampler_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.close()
        self.rewind()
        self.samples_done = state["samples_done"]
        self._quiet_batches = state.get("quiet_batches", 0)
        self._saved_order = state.get("order") if self.samples_done else None
        if state.get("generator") is not None:
            self._order.restore_generator(state["generator"])


class _Jobs:
    """A sampler whose contents change each epoch, under workers that may persist."""

    source: Iterator[SeededKeys] = iter(())

    def __iter__(self) -> Iterator[SeededKeys]:
        return self.source


def _plain_tensors(loader: DataLoader[Any]) -> tuple[TensorDataset, torch.Tensor | None] | None:
    """The tensors behind data whose batches one index can fetch, and the rows in use."""
    dataset, rows = loader.dataset, None
    while type(dataset) is Subset and len(dataset.indices):
        indices = torch.as_tensor(dataset.indices, dtype=torch.int64)
        if indices.min() < 0:
            return None
        dataset, rows = dataset.dataset, indices if rows is None else indices[rows]
    stock = loader.collate_fn is default_collate and loader.batch_sampler is not None
    return (dataset, rows) if stock and type(dataset) is TensorDataset else None
