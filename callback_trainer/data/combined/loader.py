"""The one `DataLoader` that stands for a `Mix` or a `Zip`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import DataLoader

from ...config.errors import ConfigError
from ..combinations import Combination
from ..iteration import is_stream
from ..order import Order
from .as_stream import CombinedStream
from .by_index import CombinedDataset


def as_it_is(item: Any) -> Any:
    """A `collate_fn` for items that come one by one."""
    return item


def combined_loader(
    combination: Combination,
    parts: Sequence[DataLoader[Any]],
    split: str,
    seed: int,
    batching: dict[str, Any],
) -> DataLoader[Any]:
    """`parts` give the items. If those are examples, a loader with `batching` batches them."""
    name = type(combination).__name__
    for number, part in enumerate(parts, 1):
        if not is_stream(part) and not len(Order(part, split, processes=1)):
            raise ConfigError(
                f"Part {number} of the {name} gives nothing. Fill it or leave it out."
            )
    if combination.has_loaders:
        pins = any(part.pin_memory for part in parts)
        batching = {"batch_size": None, "collate_fn": as_it_is, "pin_memory": pins}
    if not any(map(is_stream, parts)):
        dataset = CombinedDataset(combination, parts, split, seed)
        return DataLoader(dataset, **_workers_for(parts) | batching)
    if batching.get("num_workers"):
        raise ConfigError(
            f"Each worker would repeat a {name} that holds a stream. Set num_workers to 0, or make "
            "each part a DataLoader with workers of its own."
        )
    return DataLoader(CombinedStream(combination, parts, split, seed), **batching)


def _workers_for(parts: Sequence[DataLoader[Any]]) -> dict[str, Any]:
    """One set of workers serves all parts. It is like that of the part which has the most."""
    most = max(parts, key=lambda part: part.num_workers)
    if not most.num_workers:
        return {}
    starts = [part.worker_init_fn for part in parts if part.worker_init_fn is not None]
    keys = ("num_workers", "timeout", "prefetch_factor", "multiprocessing_context")
    return {key: getattr(most, key) for key in keys} | {
        "worker_init_fn": functools.partial(_call_all, starts)
    }


def _call_all(starts: Sequence[Callable[[int], None]], worker: int) -> None:
    for start in starts:
        start(worker)
