"""The two ways to go through data: by index in some order, or as a stream."""

from collections.abc import Iterable, Iterator, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler

from ..randomness import derive_seed


class Shuffled(Sampler[int]):
    """An order that depends on the seed and the epoch alone."""

    def __init__(self, data: Sized, seed: int) -> None:
        self.data, self.seed, self.epoch = data, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def indices(self) -> torch.Tensor:
        generator = torch.Generator().manual_seed(derive_seed(self.seed, "order", self.epoch))
        return torch.randperm(len(self.data), generator=generator, device="cpu")

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices().tolist())

    def __len__(self) -> int:
        return len(self.data)


class PlainIterable(IterableDataset[Any]):
    """Any iterable of examples, as the kind of dataset that `DataLoader` takes."""

    def __init__(self, source: Iterable[Any]) -> None:
        self.source = source

    def __iter__(self) -> Iterator[Any]:
        return iter(self.source)


class ManagedStream(IterableDataset[Any]):
    """A stream that a trainer has made. It heeds `shuffle` itself, and begins each pass anew."""


def has_own_iteration(loader: DataLoader[Any]) -> bool:
    return type(loader).__iter__ is not DataLoader.__iter__


def is_stream(loader: DataLoader[Any]) -> bool:
    """Whether its data can only be read from the start, and not by index."""
    is_indexed = hasattr(loader.dataset, "__getitem__")
    return (
        isinstance(loader.dataset, IterableDataset) or not is_indexed or has_own_iteration(loader)
    )
