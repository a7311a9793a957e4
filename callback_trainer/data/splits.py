"""A trainer's data: the source to train on, those to evaluate on, and the batch in hand."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..config.errors import ConfigError
from ..distributed.comm import Ranks
from .batches import Mover
from .combinations import Combination
from .combined.as_stream import CombinedStream, CombinedStreamSource
from .combined.by_index import CombinedDataset, CombinedIndexedSource
from .counting import Counted, guess_examples
from .indexed import IndexedSource
from .iteration import is_stream
from .limited import LimitedSource
from .loaders import refuse_if_prepared
from .source import END, DataSource
from .stream import StreamSource

Loaders = DataLoader[Any] | Mapping[str, DataLoader[Any]]
ONLY_SET = ""
"""The name of evaluation data that is not one of several sets."""


class Splits:
    """A trainer's sources of data: one to train on, and named ones to evaluate on."""

    def __init__(
        self,
        seed: int,
        sharding: str,
        ranks: Ranks,
        warn: Callable[[str], None],
        limits: Mapping[str, int | None] | None = None,
    ) -> None:
        self.seed, self._sharding, self._ranks, self._warn = seed, sharding, ranks, warn
        self._limits = limits or {}
        """The most batches that a rank gets in one pass, for `train` and for `eval`."""
        self.train: DataSource | None = None
        self.evaluation: dict[str, DataSource] = {}
        self.wrap_train: Callable[[DataSource], DataSource] = lambda source: source
        """For a trainer that makes its batches out of the loader's, as by sampling answers."""

    def set_train(self, loader: DataLoader[Any] | None) -> None:
        self.train = None if loader is None else self.wrap_train(self._limited(loader, "train"))

    def set_evaluation(self, loaders: Loaders | None) -> None:
        self.evaluation = {} if loaders is None else self.sources_for(loaders)

    def sources_for(self, loaders: Loaders) -> dict[str, DataSource]:
        named = loaders if isinstance(loaders, Mapping) else {ONLY_SET: loaders}
        return {name: self._limited(loader, "eval") for name, loader in named.items()}

    def _limited(self, loader: DataLoader[Any], split: str) -> DataSource:
        source, limit = self.source_for(loader, split), self._limits.get(split)
        return source if limit is None else LimitedSource(source, limit)

    def source_for(self, loader: DataLoader[Any], split: str) -> DataSource:
        if not isinstance(loader, DataLoader):
            raise ConfigError(
                f"{split}_dataloader must be a DataLoader, not a {type(loader).__name__}. Assign "
                f"other data to {split}_data."
            )
        refuse_if_prepared(loader)
        dataset = loader.dataset
        if isinstance(dataset, Combination):
            raise ConfigError(
                f"A {type(dataset).__name__} cannot go into a DataLoader. Pass it as {split}_data."
            )
        source: DataSource
        if is_stream(loader):
            stream = CombinedStreamSource if isinstance(dataset, CombinedStream) else StreamSource
            source = stream(loader, split, self.seed, self._ranks, self._sharding)
        else:
            rows = CombinedIndexedSource if isinstance(dataset, CombinedDataset) else IndexedSource
            source = rows(loader, split, self.seed, self._ranks, self._warn)
        if source.batches_per_epoch() == 0:
            raise ConfigError(
                f"The {split} loader gives no batch, or too few for the processes. Unset "
                "drop_last, or lower batch_size."
            )
        return source

    def reseed(self, seed: int) -> None:
        self.seed = seed
        for source in self._sources():
            source.reseed(seed)

    def close(self) -> None:
        for source in self._sources():
            source.close()

    def _sources(self) -> list[DataSource]:
        return [source for source in (self.train, *self.evaluation.values()) if source]


class Fetcher:
    """Brings batches to the device, and remembers how many examples the latest had."""

    def __init__(self, device: torch.device) -> None:
        self.mover = Mover(device)
        self.latest: Counted | None = None
        self._batch: Any = None
        self.is_last = False
        """The latest batch is known to be this rank's last of the epoch."""

    def fetch(self, source: DataSource) -> Any:
        batch = source.next()
        if batch is END:
            self.forget()
            return END
        self._batch = batch = self.mover.move(batch, source.loader.pin_memory)
        self.latest, self.is_last = Counted(batch, source.batch_samples), source.known_empty
        return batch

    def examples_in(self, batch: Any) -> int:
        return guess_examples(batch) if self.latest is None else self.latest.examples_in(batch)

    def examples_as_fetched(self, batch: Any) -> int:
        """The same, but quicker for a batch that no callback has had yet."""
        if self.latest is not None and batch is self._batch:
            return self.latest.examples
        return self.examples_in(batch)

    def forget(self) -> None:
        self.latest, self._batch, self.is_last = None, None, False

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """For a pass over other data, which may come in the middle of a step."""
        held = self.latest, self._batch, self.is_last
        try:
            yield
        finally:
            self.latest, self._batch, self.is_last = held
