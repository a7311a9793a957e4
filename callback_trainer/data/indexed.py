"""Map-style data. Its position is a count of examples, so resuming reloads none."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate, default_convert

from ..checkpoint.errors import CheckpointError
from ..config.errors import ConfigError
from ..distributed.comm import Ranks
from ..randomness import derive_seed, next_number, preserved, seeded
from .batches import quick_collate, to_device
from .dataset_state import DatasetState
from .fingerprint import Fingerprint, has_only_grown
from .order import Batches, Growth, Order
from .own_generators import generators_for_batches
from .source import END, DataSource
from .workers import SeededKeys, worker_loader


class IndexedSource(DataSource):
    """The source of a dataset that is read by index, in the order that its sampler gives."""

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
        self._saved_order: dict[str, Any] = {}
        """What a loaded checkpoint says of this epoch's order, until the epoch is opened."""
        self._growth: list[Growth] = []
        saved = (loader.dataset, loader.collate_fn) if split == "train" else (None, None)
        self._dataset_state = DatasetState(*saved)
        if self._dataset_state.holders and loader.num_workers:
            raise ConfigError(
                f"The dataset {type(self._dataset_state.holders[0]).__name__} has a state_dict, "
                "but each loader worker would change a copy of that state, which no checkpoint "
                "holds. Set num_workers to 0. For augmentation, draw from the global generators "
                "of torch, NumPy or random instead, which need no state."
            )
        self._tensors = _plain_tensors(loader)
        self._drawn: tuple[int, Any] | None = None
        self._generator_state: torch.Tensor | None = None  # before this epoch was drawn
        self._batches = Batches([], [0])
        self._next = self._done = self._count = 0
        self._needs_seed = _runs_user_code(loader)  # seeding costs as much as a small batch
        self._jobs = _Jobs()
        self._workers: DataLoader[Any] | None = None
        self._from_workers: Iterator[Any] | None = None

    def batches_per_epoch(self) -> int:
        return self._whole_rounds(len(self._order))

    def open(self, epoch: int) -> None:
        self.epoch = epoch
        if self._drawn is None or self._drawn[0] != epoch:
            self._catch_up()
            self._generator_state = self._sampler_state()
            drawn = self._order.draw(epoch, self.seed, self._growth)
            self._drawn = epoch, self._order.unpack(self._saved_order.get("drawn"), drawn)
        self._set_epoch_of_dataset()
        self._batches = self._order.batches(self._drawn[1], self.samples_done)
        self._check_order()
        self._next, self._done = self.ranks.data_rank, 0
        self._count = self._whole_rounds(len(self._batches))
        self.known_empty = self._next >= self._count
        if self.loader.num_workers and self._tensors is None:
            self._start_workers()

    def _catch_up(self) -> None:
        """At an epoch's start, a generator that the dataset shares has had those draws already."""
        generators = {} if self.samples_done else self._dataset_state.find_generators()
        with preserved(generators.values()):
            self._order.catch_up(self.epoch, self.seed)

    def _set_epoch_of_dataset(self) -> None:
        """An epoch that had begun has had this call before, so its effect on state is undone."""
        if self.samples_done:
            self._dataset_state.hold()
        else:
            self._dataset_state.restore()
        if hasattr(self.loader.dataset, "set_epoch"):
            self.loader.dataset.set_epoch(self.epoch)
            self._dataset_state.find_generators()
        self._dataset_state.restore()

    def order_checksum(self, count: int | None = None) -> int:
        """Of the first `count` examples of the open epoch, or of all."""
        return self._batches.checksum(count)

    def _check_order(self) -> None:
        saved = self._saved_order
        if "seen" in saved and saved["seen"] != self.order_checksum(self.samples_done):
            self._drawn = None
            raise CheckpointError(
                f"The checkpoint is {self.samples_done:,} examples into an epoch, but the training "
                "data now comes in another order, so some examples would come twice and some not "
                "at all. Keep `shuffle` and the sampler as they were, or resume from a checkpoint "
                "at the end of an epoch."
            )
        # Format 2 has a checksum of the whole order, which may differ without any harm.
        if saved.get("order") and saved["order"] != self._batches.checksum():
            self._warn(
                "The order of the training data is not the one that was saved, so examples of this "
                "epoch may come twice or not at all."
            )
        self._saved_order = {}
        if self.ranks.size == 1:
            return
        (orders,) = self.ranks.tally("order", self.order_checksum())
        if not orders.is_unanimous:
            raise ConfigError(
                f"The {self.split} data or its sampler differs between processes, so it cannot be "
                "sharded. Give every process the same data, and seed the sampler."
            )

    def _start_workers(self) -> None:
        mine = range(self._next, self._count, self.ranks.data_size)
        # The copies in the workers are seeded from the originals, so that the user's seeds count.
        originals = generators_for_batches(self.loader.dataset, self.loader.collate_fn)
        own_seed = derive_seed(*map(next_number, originals.values()))
        self._jobs.source = (
            SeededKeys(self._seed(index), own_seed, keys_of(self.loader, self._batches, index))
            for index in mine
        )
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
        keys = keys_of(self.loader, self._batches, index)
        self.batch_samples = None if self.loader.batch_sampler is None else len(keys)
        if self._from_workers is not None:
            return next(self._from_workers)
        if not self._needs_seed:
            return fetch(self.loader, keys)
        self._dataset_state.hold()
        with seeded(self._seed(index)):
            return fetch(self.loader, keys)

    def _seed(self, index: int) -> int:
        return derive_seed(self.seed, self.split, self.epoch, self._batches.bounds[index])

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
        self._dataset_state.release()
        self.samples_done = min(self._batches.bounds[self._done], len(self._batches.keys))

    def at_end(self, look_ahead: bool) -> bool:
        return self._done >= self._count

    def rewind(self) -> None:
        self.samples_done = 0
        self._drawn = self._from_workers = None
        self._saved_order, self._growth = {}, []
        self._dataset_state.release()

    def close(self) -> None:
        self._workers = self._from_workers = None
        self._jobs.source = iter(())

    def _sampler_state(self) -> torch.Tensor | None:
        generator = self._order.generator
        return generator.get_state() if isinstance(generator, torch.Generator) else None

    def state_dict(self) -> dict[str, Any]:
        return {
            "samples_done": self.samples_done,
            "generator": self._generator_state if self._drawn else self._sampler_state(),
            "growth": [list(growth) for growth in self._growth],
            "processes": self.ranks.data_size,
            **self._dataset_state.state_dict(),
            **self._order_state(),
        }

    def _order_state(self) -> dict[str, Any]:
        if self._drawn is None or not self.samples_done:
            return self._saved_order
        # Several processes agree on the order, so their sampler can be relied on to repeat it.
        drawn = self._order.pack(self._drawn[1]) if self.ranks.size == 1 else None
        return {"seen": self.order_checksum(self.samples_done), "drawn": drawn}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.close()
        self.rewind()
        self.samples_done = state["samples_done"]
        self._growth = [Growth(*growth) for growth in state.get("growth", [])]
        if self.samples_done:
            self._saved_order = {k: state[k] for k in ("seen", "drawn", "order") if k in state}
        if state.get("generator") is not None:
            self._order.restore_generator(state["generator"])
        # A process that is new would get the generators of another, and draw the same numbers.
        is_alike = state.get("processes") == self.ranks.data_size
        generators = state["dataset_generators"] if is_alike else {}
        self._dataset_state.load_state_dict(state.get("datasets", []), generators)
        if not self.samples_done:  # the epoch is still to begin, and pre-epoch may change them
            self._dataset_state.restore()

    def continue_after_change(self, then: Fingerprint) -> None:
        if not self.samples_done:
            return
        can_go_on = self._order.can_grow() and has_only_grown(self.loader, then)
        if self.ranks.any("changed data", not can_go_on):
            super().continue_after_change(then)
        self._growth.append(Growth(then["size"], self.samples_done))


def keys_of(loader: DataLoader[Any], batches: Batches, index: int) -> Any:
    """The list of a batch's keys, or the one key if the loader does not make batches."""
    keys = batches.keys[batches.bounds[index] : batches.bounds[index + 1]]
    keys = keys if isinstance(keys, list) else keys.tolist()
    return keys[0] if loader.batch_sampler is None else keys


def fetch(loader: DataLoader[Any], keys: Any) -> Any:
    """The batch that the loader would make of these keys."""
    dataset: Any = loader.dataset
    if loader.batch_sampler is None:
        return loader.collate_fn(dataset[keys])
    fetch_many = getattr(dataset, "__getitems__", None)
    samples = fetch_many(keys) if fetch_many else [dataset[key] for key in keys]
    collate = loader.collate_fn
    return quick_collate(samples) if collate is default_collate else collate(samples)


class _Jobs:
    """A sampler whose contents change each epoch, under workers that may persist."""

    source: Iterator[SeededKeys] = iter(())

    def __iter__(self) -> Iterator[SeededKeys]:
        return self.source


def _runs_user_code(loader: DataLoader[Any]) -> bool:
    """Whether fetching a batch runs any code that could draw a random number."""
    dataset = loader.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    is_stored = type(dataset) in (list, tuple, range, np.ndarray, torch.Tensor, TensorDataset)
    return not is_stored or loader.collate_fn not in (default_collate, default_convert)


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
