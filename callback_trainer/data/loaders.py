"""Building a `DataLoader` from the config, or checking a ready one against it."""

import gc
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from ..config.choices import is_changed
from ..config.errors import ConfigError
from ..config.schema import TrainerConfig
from ..randomness import preserved_randomness
from .combinations import Combination, combination_of
from .combined.loader import as_it_is, combined_loader
from .digest import is_instance
from .iteration import ManagedStream, PlainIterable, Shuffled, has_own_iteration, is_stream

_MAX_WRAPPERS, _MAX_PARTS = 5, 64


def make_loader(
    data: Any, split: str, config: TrainerConfig, seed: int, collate_fn: Any, pin_memory: bool
) -> DataLoader[Any]:
    if isinstance(data, DataLoader):
        refuse_if_prepared(data)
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
    size = (None if split == "train" else config.eval_batch_size) or config.batch_size
    batching = {
        "batch_size": size,
        "drop_last": split == "train" and config.drop_last,
        "num_workers": config.num_workers,
        "collate_fn": collate_fn,
        "pin_memory": pin_memory,
    }
    if isinstance(data, Combination) and data.has_loaders:
        _check_loaders_of(data, split, config, collate_fn)
        return combined_loader(data, data.parts, split, seed, batching)
    loaders = []
    for part in data.parts if isinstance(data, Combination) else [data]:
        _check_examples(part, split, size, collate_fn)
        options = {"batch_size": None, "collate_fn": as_it_is} if part is not data else batching
        loaders.append(_loader_of(part, config.shuffle and split == "train", seed, options))
    datasets = [loader.dataset for loader in loaders]
    is_managed = any(isinstance(dataset, ManagedStream) for dataset in datasets)
    if split == "train" and all(map(is_stream, loaders)) and not is_managed:
        _settle(config, "shuffle", False, "iterable data comes in its own order")
    if isinstance(data, Combination):
        return combined_loader(data, loaders, split, seed, batching)
    return loaders[0]


def _is_indexed(data: Any) -> bool:
    has_rows = hasattr(data, "__getitem__") and isinstance(data, Sized)
    return has_rows and not isinstance(data, IterableDataset)


def _loader_of(data: Any, shuffle: bool, seed: int, options: dict[str, Any]) -> DataLoader[Any]:
    if _is_indexed(data):
        return DataLoader(data, sampler=Shuffled(data, seed) if shuffle else None, **options)
    return DataLoader(data if isinstance(data, IterableDataset) else PlainIterable(data), **options)


def _check_examples(data: Any, split: str, size: int, collate_fn: Any) -> None:
    """Refuses data that is not a dataset or an iterable of single examples."""
    is_readable = _is_indexed(data) or isinstance(data, Iterable)
    if isinstance(data, str | Path | Mapping) or not is_readable:
        raise ConfigError(
            f"{split}_data is a {type(data).__name__}. Pass a dataset with __len__ and "
            "__getitem__, an iterable of examples, or a DataLoader."
        )
    if collate_fn is None and _is_columns(data):
        raise ConfigError(
            f"{split}_data is a tuple of {len(data)} arrays with {len(data[0])} rows each. If they "
            "are inputs and targets, pass TensorDataset(x, y); if examples, pass a list."
        )
    takes_one_at_a_time = collate_fn is not None and size == 1
    is_ours = isinstance(data, ManagedStream)
    if not (_is_indexed(data) or takes_one_at_a_time or is_ours) and _reads_a_loader(data):
        raise ConfigError(
            f"{split}_data is a {type(data).__name__} that reads a DataLoader, so its items "
            "may be batches already. If they are, pass DataLoader(data, batch_size=None). If "
            f"they are single examples, pass DataLoader(data, batch_size={size}). To combine "
            "loaders, pass Zip(a, b) or Mix(a, b), from callback_trainer."
        )


def _check_loaders_of(data: Combination, split: str, config: TrainerConfig, collate: Any) -> None:
    for loader in data.parts:
        refuse_if_prepared(loader)
    own = ("batch_size", "shuffle", "drop_last", "num_workers")
    keys = [k for k in (own if split == "train" else ["eval_batch_size"]) if is_changed(config, k)]
    if collate is not None and split == "train":
        keys.append("collate_fn")
    if keys:
        raise ConfigError(
            f"{keys[0]} is set, but the loaders of a {type(data).__name__} make their own batches. "
            "Set it there, or combine the datasets in place of the loaders."
        )


def refuse_if_prepared(loader: DataLoader[Any]) -> None:
    if is_instance(loader, "accelerate.data_loader", "DataLoaderAdapter"):
        raise ConfigError(
            "This DataLoader was prepared by accelerate, so it shards and pads the data itself. "
            "Pass it as it was before prepare(): the trainer gives each process its share, and "
            "moves the batches to the device."
        )


def in_order(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A loader like this one that gives every example once, in the dataset's order."""
    refuse_if_prepared(loader)
    if (combination := combination_of(loader.dataset)) is not None:
        raise _cannot_order(combination)
    batching = _batching_in_order(loader)
    if batching is None:
        return loader
    if has_own_iteration(loader):
        raise _cannot_order(loader)
    return DataLoader(
        loader.dataset,
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=loader.prefetch_factor,
        **batching,
    )


def _batching_in_order(loader: DataLoader[Any]) -> dict[str, Any] | None:
    """The arguments of `DataLoader` that put it in order, or `None` if it is."""
    dataset: Any = loader.dataset
    batches: Any = loader.batch_sampler
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
        return {"batch_size": loader.batch_size} if loader.drop_last else None
    if batches is not None and type(batches) is not BatchSampler:
        with preserved_randomness():
            drawn = [list(batch) for batch in batches]
        if [key for batch in drawn for key in batch] != list(range(len(dataset))):
            raise _cannot_order(batches)
        return None if has_own_iteration(loader) else {"batch_sampler": drawn}
    sampler: Any = loader.sampler if batches is None else batches.sampler
    if type(sampler) is SequentialSampler and not (batches is not None and batches.drop_last):
        return None
    if not isinstance(sampler, SequentialSampler | RandomSampler | DistributedSampler | Shuffled):
        with preserved_randomness():
            keys = list(sampler) if hasattr(sampler, "__len__") else []
        if len(keys) != len(dataset) or not all(hasattr(key, "__index__") for key in keys):
            raise _cannot_order(sampler)
    return {"batch_size": None if batches is None else batches.batch_size}


def _cannot_order(culprit: object) -> ConfigError:
    return ConfigError(
        f"predict() gives one result for each example in the dataset's order, but this "
        f"{type(culprit).__name__} chooses or orders the examples itself. Pass the dataset, or a "
        "Subset of it."
    )


def _reads_a_loader(item: Any, depth: int = 0) -> bool:
    """Whether it wraps a `DataLoader` or an iterator of one, as `zip` or a generator may."""
    if isinstance(item, DataLoader):
        return item.batch_sampler is not None
    if type(item).__module__ == DataLoader.__module__ and isinstance(item, Iterator):
        return True
    if depth == _MAX_WRAPPERS or not isinstance(item, Iterable):
        return False
    if isinstance(item, list | tuple | dict | set) and len(item) > _MAX_PARTS:
        return False
    if inspect.isgenerator(item):
        parts = list(inspect.getgeneratorlocals(item).values())
    else:  # wrappers such as `zip` show what they hold to the garbage collector alone
        parts = gc.get_referents(item)
    return any(_reads_a_loader(part, depth + 1) for part in parts)


def _is_columns(data: Any) -> bool:
    """`(x, y)` would otherwise pass for a dataset of two examples."""
    if type(data) is not tuple or len(data) not in (2, 3):
        return False
    rows = {tuple(getattr(item, "shape", ()))[:1] for item in data}
    return len(rows) == 1 and min(rows) > (len(data),)


def _adopt_settings(loader: DataLoader[Any], config: TrainerConfig) -> None:
    batches = loader.batch_sampler
    sampler = batches.sampler if type(batches) is BatchSampler else batches or loader.sampler
    is_ordered = isinstance(loader.dataset, IterableDataset) or type(sampler) is SequentialSampler
    found: dict[str, Any] = {"num_workers": loader.num_workers}
    if type(batches) is BatchSampler:
        found["batch_size"] = batches.batch_size
    elif is_changed(config, "batch_size"):
        raise ConfigError("The config sets batch_size, but the DataLoader makes its own batches.")
    if is_ordered or isinstance(sampler, RandomSampler) or not config.shuffle:
        found["shuffle"] = not is_ordered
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
