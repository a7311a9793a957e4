"""The batches of one epoch of map-style data, as indices."""

import bisect
import itertools
import zlib
from collections.abc import Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import data

from ..config.errors import ConfigError
from ..randomness import derive_seed, seeded
from .loaders import Shuffled

_STATELESS = (
    Shuffled,
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)


@dataclass
class Batches:
    """Batch `i` is `keys[bounds[i]:bounds[i + 1]]`; the last bound may lie past the end."""

    keys: Any
    bounds: Sequence[int]

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def fingerprint(self) -> int:
        keys = self.keys
        if len(keys) and isinstance(keys[0], int | np.integer):
            return zlib.crc32(np.asarray(keys, dtype=np.int64).data)
        return zlib.crc32(repr(keys).encode())


class Order:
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

    def draw(self, epoch: int, seed: int) -> Any:
        if type(self.sampler) in _STATELESS or self._split != "train":
            return self._draw(epoch, seed)
        if epoch not in self._recent:
            self._recent = {old: order for old, order in self._recent.items() if old == epoch - 1}
            self._recent[epoch] = self._draw(epoch, seed)
        return self._recent[epoch]

    def _draw(self, epoch: int, seed: int) -> Any:
        self._epochs_drawn = epoch + 1
        for part in (self.sampler, getattr(self.sampler, "sampler", None)):
            if part is not None and hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        if type(self.sampler) is Shuffled:
            self.sampler.seed = seed
            return self.sampler.indices().numpy()
        if type(self.sampler) is data.SequentialSampler:
            return np.arange(len(self.sampler))
        if self._loader.generator is not None:  # as iter(loader) does, before the sampler draws
            torch.empty((), dtype=torch.int64).random_(generator=self._loader.generator)
        with seeded(derive_seed(derive_seed(seed, self._split), epoch)):
            if self._regular:
                return list(self.sampler)
            return [list(batch) for batch in self.sampler]  # it may fill one list again and again

    def batches(self, drawn: Any, start: int) -> Batches:
        """The batches of a drawn epoch, from its example `start` on."""
        if self._regular:
            end = len(drawn) if self._drop_last else len(drawn) + self._size - 1
            return Batches(drawn, range(start, max(start, end) + 1, self._size))
        bounds = [0, *itertools.accumulate(map(len, drawn))]
        later = bounds[bisect.bisect_right(bounds, start) :]
        return Batches([key for batch in drawn for key in batch], [start, *later])
