"""Parts of which at least one is a stream. Each has a source, and so keeps its own place."""

import warnings
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ...config.errors import ConfigError
from ...distributed.comm import Ranks
from ..combinations import Combination, Zip
from ..indexed import IndexedSource
from ..iteration import is_stream
from ..source import END
from ..stream import Bookmark, Read, StreamSource
from .by_index import seed_of_pass


class _Alone(Ranks):
    """One process, whatever the job has. Each reads a part whole, and the combination is shared."""

    def __init__(self) -> None:
        self.rank = self.data_rank = 0
        self.size = self.data_size = self.ranks_per_batch = 1
        self.is_main = self.speaks_for_data = True
        self.group = self.join = None


class _Part:
    """A part's source, and how far it has been read in this epoch."""

    def __init__(self, loader: DataLoader[Any], split: str) -> None:
        self.source = (
            StreamSource(loader, split, 0, _Alone(), "trainer")
            if is_stream(loader)
            else IndexedSource(loader, split, 0, _Alone(), warnings.warn)
        )
        self.taken = self.passes = 0
        self.is_at_end = False
        """The latest pass has ended, and the next has not begun."""

    def take(self) -> Any:
        item = self.source.next()
        self.is_at_end = item is END
        if self.is_at_end:
            self.passes += 1
            self.source.rewind()
        else:
            self.taken += 1
            self.source.commit(1)
        return item


class CombinedStream(IterableDataset[Any]):
    """The items of a combination, from where its parts stand."""

    def __init__(
        self, combination: Combination, loaders: Sequence[DataLoader[Any]], split: str, seed: int
    ) -> None:
        self.combination, self.seed, self._epoch = combination, seed, 0
        self._parts = [_Part(loader, split) for loader in loaders]
        self._is_placed = True
        """The parts stand at the start of an epoch or at a loaded place, and are still unread."""
        self.latest_examples: int | None = None
        """In the latest batch of a combination of loaders, if its loader knows."""

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        if not self._is_placed:
            self.rewind()
        self._is_placed = False
        for part in self._parts:
            if not part.is_at_end:
                self._open(part)
        return self._zipped() if isinstance(self.combination, Zip) else self._mixed()

    def _open(self, part: _Part) -> None:
        number = self._parts.index(part)
        part.source.reseed(seed_of_pass(self.combination, self.seed, number, part.passes))
        part.source.open(self._epoch)

    def _is_over(self) -> bool:
        return self.combination.is_over(part.passes > 0 for part in self._parts)

    def _first_of_next_pass(self, part: _Part) -> Any:
        self._open(part)
        if (item := part.take()) is END:
            raise ConfigError(
                f"Part {self._parts.index(part) + 1} of the {type(self.combination).__name__} has "
                "to begin again, but gives nothing. An iterator runs dry: pass a dataset, or set "
                "until='shortest'."
            )
        return item

    def _zipped(self) -> Iterator[Any]:
        while True:
            items = [part.take() for part in self._parts]
            if self._is_over():
                return
            for number, part in enumerate(self._parts):
                if part.is_at_end:
                    items[number] = self._first_of_next_pass(part)
            self.latest_examples = self._parts[0].source.batch_samples
            yield tuple(items)

    def _mixed(self) -> Iterator[Any]:
        weights = dict(zip(self._parts, self.combination.weights, strict=True))
        while not self._is_over():
            # Of parts that are due together, those that may end the epoch go first.
            part = min(weights, key=lambda each: (each.taken / weights[each], each.passes > 0))
            item = self._first_of_next_pass(part) if part.is_at_end else part.take()
            if item is not END:
                self.latest_examples = part.source.batch_samples
                yield item

    def checksum(self) -> int:
        """Of what the parts will give first, once they have been opened."""
        sums = [part.source.order_checksum() for part in self._parts if not part.is_at_end]
        return zlib.crc32(repr(sums).encode())

    def rewind(self) -> None:
        self._is_placed = True
        for part in self._parts:
            part.taken, part.passes, part.is_at_end = 0, 0, False
            part.source.rewind()

    def close(self) -> None:
        for part in self._parts:
            part.source.close()

    def state_dict(self) -> dict[str, Any]:
        parts = self._parts
        return {"parts": [[p.taken, p.passes, p.is_at_end, p.source.state_dict()] for p in parts]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._is_placed = True
        for part, saved in zip(self._parts, state["parts"], strict=True):
            part.taken, part.passes, part.is_at_end, place = saved
            part.source.load_state_dict(place)


class CombinedStreamSource(StreamSource):
    """The source of a `CombinedStream`. Every rank reads all of it, and keeps its own batches."""

    _source: CombinedStream

    def __init__(
        self, loader: DataLoader[Any], split: str, seed: int, ranks: Ranks, sharding: str
    ) -> None:
        super().__init__(loader, split, seed, ranks, "trainer")
        if sharding == "dataset" and ranks.data_size > 1:
            raise self._sharded_part()

    def _sharded_part(self) -> ConfigError:
        return ConfigError(
            f"The parts of a {type(self._source.combination).__name__} cannot differ between "
            "processes. Give every process the same data, and leave iterable_sharding unset: the "
            "trainer gives each its share."
        )

    def _start(self, offset: int) -> None:
        self._source.seed = self.seed
        super()._start(offset)
        if self.ranks.data_size > 1:
            (checksums,) = self.ranks.tally("parts", self._source.checksum())
            if not checksums.is_unanimous:
                raise self._sharded_part()

    def _bookmark_at_start(self) -> Bookmark:
        self._source.rewind()  # a user may have looked at the loader's first batches
        return super()._bookmark_at_start()

    def _read(self, collate: bool = True) -> Read:
        read = super()._read(collate)
        is_batch = self._source.combination.has_loaders
        return Read(read.batch, self._source.latest_examples) if is_batch else read

    def rewind(self) -> None:
        super().rewind()
        self._source.rewind()

    def close(self) -> None:
        super().close()
        self._source.close()
