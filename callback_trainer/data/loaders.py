"""Building a `DataLoader` from the config, or checking a ready one against it."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    Sampler,
    SequentialSampler,
)

from ..config.choices import is_changed
from ..config.errors import ConfigError
from ..config.schema import TrainerConfig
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


def make_loader(
    data: Any, split: str, config: TrainerConfig, seed: int, collate_fn: Any, pin_memory: bool
) -> DataLoader[Any]:
    if isinstance(data, DataLoader):
        if collate_fn is not None and collate_fn is not data.collate_fn and split == "train":
            raise ConfigError("A ready DataLoader has its own collate_fn. Set it there instead.")
        if split == "train":
            _adopt_settings(data, config)
        elif config.eval_batch_size not in (None, data.batch_size):
            raise ConfigError(
                f"The config sets eval_batch_size to {config.eval_batch_size}, but the DataLoader "
                f"has {data.batch_size}. Remove the key."
            )
        return data
    indexed = hasattr(data, "__getitem__") and isinstance(data, Sized)
    if isinstance(data, str | Path | Mapping) or not (indexed or isinstance(data, Iterable)):
        raise ConfigError(
            f"{split}_data is a {type(data).__name__}. Pass a dataset with __len__ and "
            "__getitem__, an iterable of examples, or a DataLoader."
        )
    if collate_fn is None and _is_columns(data):
        raise ConfigError(
            f"{split}_data is a tuple of {len(data)} arrays with {len(data[0])} rows each. If they "
            "are inputs and targets, pass TensorDataset(x, y); if examples, pass a list."
        )
    sampler = None
    if indexed and not isinstance(data, IterableDataset):
        sampler = Shuffled(data, seed) if config.shuffle and split == "train" else None
    else:
        if split == "train":
            _settle(config, "shuffle", False, "iterable data comes in its own order")
        data = data if isinstance(data, IterableDataset) else PlainIterable(data)
    own_size = None if split == "train" else config.eval_batch_size
    return DataLoader(
        data,
        own_size or config.batch_size,
        drop_last=split == "train" and config.drop_last,
        sampler=sampler,
        num_workers=config.num_workers,
        collate_fn=collate_fn,
        pin_memory=pin_memory,
    )


def _is_columns(data: Any) -> bool:
    """`(x, y)` would otherwise pass for a dataset of two examples."""
    if type(data) is not tuple or len(data) not in (2, 3):
        return False
    rows = {tuple(getattr(item, "shape", ()))[:1] for item in data}
    return len(rows) == 1 and min(rows) > (len(data),)


def _adopt_settings(loader: DataLoader[Any], config: TrainerConfig) -> None:
    batches = loader.batch_sampler
    sampler = batches.sampler if type(batches) is BatchSampler else batches or loader.sampler
    in_order = isinstance(loader.dataset, IterableDataset) or type(sampler) is SequentialSampler
    found: dict[str, Any] = {"num_workers": loader.num_workers}
    if type(batches) is BatchSampler:
        found["batch_size"] = batches.batch_size
    elif is_changed(config, "batch_size"):
        raise ConfigError("The config sets batch_size, but the DataLoader makes its own batches.")
    if in_order or isinstance(sampler, RandomSampler) or not config.shuffle:
        found["shuffle"] = not in_order
    if config.drop_last and not getattr(batches, "drop_last", loader.drop_last):
        raise ConfigError("The config sets drop_last, but the DataLoader does not. Set it there.")
    for key, value in found.items():
        _settle(config, key, value, f"the DataLoader has {value}")


def _settle(config: TrainerConfig, key: str, value: Any, reason: str) -> None:
    if key in config.model_fields_set and getattr(config, key) != value:
        raise ConfigError(
            f"The config sets {key} to {getattr(config, key)}, but {reason}. Remove the key."
        )
    setattr(config, key, value)
