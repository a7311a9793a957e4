"""The batches of one epoch of map-style data, as indices."""

import bisect
import itertools
import zlib
from collections.abc import Sequence, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from ..config.errors import ConfigError
from ..randomness import derive_seed, seeded
from .digest import digest
from .iteration import Shuffled

_STATELESS = (
    Shuffled,
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)


class Growth(NamedTuple):
    """Rows were appended within an epoch, when `done` of the `size` earlier ones had been read."""

    size: int
    done: int


@dataclass
class Batches:
    """The batches of an epoch.

    Batch `i` is `keys[bounds[i]:bounds[i + 1]]`; the last bound may lie past the end.
    """

    keys: Any
    bounds: Sequence[int]

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def checksum(self, count: int | None = None) -> int:
        """Of the first `count` keys, or of all."""
        keys = self.keys[:count]
        if _are_numbers(keys):
            return zlib.crc32(np.asarray(keys, dtype=np.int64).data)
        return int(digest(list(keys), len(keys))[0])


def _are_numbers(keys: Any) -> bool:
    return len(keys) > 0 and isinstance(keys[0], int | np.integer)


class Order:
    """Draws each epoch's order from a loader's sampler, and cuts it into batches."""

    def __init__(self, loader: data.DataLoader[Any], split: str, processes: int) -> None:
        self._loader, self._split = loader, split
        batcher: Any = loader.batch_sampler
        self._regular = batcher is None or type(batcher) is data.BatchSampler
        self.sampler: Any = loader.sampler if batcher is None else batcher
        self._size, self._drop_last = 1, False
        if type(batcher) is data.BatchSampler:
            self.sampler, self._size, self._drop_last = (
                batcher.sampler,
                batcher.batch_size,
                batcher.drop_last,
            )
        name = type(self.sampler).__name__
        if not isinstance(self.sampler, Sized):
            raise ConfigError(f"The sampler {name} cannot be sharded or resumed. Give it __len__.")
        shards = [getattr(s, "num_replicas", 1) for s in (self.sampler, loader.sampler)]
        if processes > 1 and max(shards) > 1:
            raise ConfigError(
                f"The sampler {name} shards the data itself, and repeats examples as padding. "
                "Remove it: the trainer gives each process its share."
            )
        self.generator: torch.Generator | None = getattr(self.sampler, "generator", None)
        self._epochs_drawn = 0
        self._recent: dict[int, Any] = {}
        """A sampler with a state of its own cannot go back, so its last two orders are kept."""

    def __len__(self) -> int:
        whole, rest = divmod(len(self.sampler), self._size)
        return whole + bool(rest and not self._drop_last)

    def restore_generator(self, state: torch.Tensor) -> None:
        if self.generator is not None and type(self.sampler) in _STATELESS:
            self.generator.set_state(state)

    def catch_up(self, epoch: int, seed: int) -> None:
        """A sampler with a state of its own gets there by drawing the earlier epochs again."""
        while type(self.sampler) not in _STATELESS and self._epochs_drawn < epoch:
            self.draw(self._epochs_drawn, seed)

    def can_grow(self) -> bool:
        """Whether the order that the dataset had with fewer rows can be drawn again."""
        sampler = self.sampler
        if type(sampler) is data.RandomSampler:
            return not sampler.replacement and len(sampler) == len(sampler.data_source)
        return type(sampler) in (Shuffled, data.SequentialSampler)

    def draw(self, epoch: int, seed: int, growth: Sequence[Growth] = ()) -> Any:
        if growth and self.can_grow() and type(self.sampler) is not data.SequentialSampler:
            return self._draw_with_growth(epoch, seed, growth)
        if type(self.sampler) in _STATELESS or self._split != "train":
            return self._draw(self.sampler, epoch, seed)
        if epoch not in self._recent:
            self._recent = {old: order for old, order in self._recent.items() if old == epoch - 1}
            self._recent[epoch] = self._draw(self.sampler, epoch, seed)
        return self._recent[epoch]

    def _draw_with_growth(self, epoch: int, seed: int, growth: Sequence[Growth]) -> Any:
        """The order as the epoch began, with each lot of new rows shuffled into its unread part."""
        rows = range(growth[0].size)
        first: Any = Shuffled(rows, seed)
        if type(self.sampler) is data.RandomSampler:
            first = data.RandomSampler(rows, generator=self.generator)
        order = np.asarray(self._draw(first, epoch, seed))
        later_sizes = [*(size for size, _ in growth[1:]), len(self.sampler)]
        for (size, done), later_size in zip(growth, later_sizes, strict=True):
            order = np.concatenate([order, np.arange(size, later_size)])
            np.random.RandomState(derive_seed(seed, "growth", epoch, size)).shuffle(order[done:])
        return order

    def _draw(self, sampler: Any, epoch: int, seed: int) -> Any:
        self._epochs_drawn = epoch + 1
        for part in (sampler, getattr(sampler, "sampler", None)):
            if part is not None and hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        if type(sampler) is Shuffled:
            sampler.seed = seed
            return sampler.indices().numpy()
        if type(sampler) is data.SequentialSampler:
            return np.arange(len(sampler))
        if self._loader.generator is not None:  # as iter(loader) does, before the sampler draws
            torch.empty((), dtype=torch.int64).random_(generator=self._loader.generator)
        with seeded(derive_seed(derive_seed(seed, self._split), epoch)):
            if self._regular:
                return list(sampler)
            return [list(batch) for batch in sampler]  # it may fill one list again and again

    def pack(self, drawn: Any) -> dict[str, Any] | None:
        """A drawn order for a checkpoint, if the sampler may never give it again."""
        # The weights of a WeightedRandomSampler often follow the training.
        kind = type(self.sampler)
        keys = drawn if self._regular else [key for batch in drawn for key in batch]
        if (kind in _STATELESS and kind is not data.WeightedRandomSampler) or not _are_numbers(
            keys
        ):
            return None
        sizes = None if self._regular else torch.tensor([len(batch) for batch in drawn])
        return {"keys": torch.as_tensor(keys), "sizes": sizes}

    def unpack(self, packed: dict[str, Any] | None, drawn: Any) -> Any:
        """The order that `pack` has kept, else the one just drawn."""
        if packed is None:
            return drawn
        keys, sizes = packed["keys"], packed["sizes"]
        if self._regular:
            return keys.tolist()
        # The same examples in other batches, as after a change of the batch size.
        if sizes is None or keys.tolist() == [key for batch in drawn for key in batch]:
            return drawn
        return [batch.tolist() for batch in keys.split(sizes.tolist())]

    def batches(self, drawn: Any, start: int) -> Batches:
        """The batches of a drawn epoch, from its example `start` on."""
        if self._regular:
            end = len(drawn) if self._drop_last else len(drawn) + self._size - 1
            return Batches(drawn, range(start, max(start, end) + 1, self._size))
        bounds = [0, *itertools.accumulate(map(len, drawn))]
        later = bounds[bisect.bisect_right(bounds, start) :]
        return Batches([key for batch in drawn for key in batch], [start, *later])
