"""The identity of a loader's data, by which a run tells its own checkpoints from another's.

No example is fetched for it. That would run the dataset's own code, which may be slow, draw from
a generator of its own, or give something else each time. What the dataset holds is read instead.
"""

import contextlib
import inspect
import os
from collections.abc import Iterable, Iterator, Mapping, Set, Sized
from io import IOBase
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset

from .combinations import combination_of, datasets_in
from .digest import Digest, digest, is_column, is_instance, same_digest
from .iteration import PlainIterable

Fingerprint = dict[str, Any]
"""`size` in examples, the digest that the dataset `stated`, the digests of its `columns` and its
`settings` by name, the `combination` of its parts, any `limit`, the loader's `batching`, the number
of `processes`, and whether it is `sharded` over them."""

_MAX_FIELDS = 32  # a longer list or dict is taken for rows, not for a group of columns
_MAX_DEPTH = 6
_NO_DATASETS = (Tensor, np.ndarray, np.generic, Mapping, Set, str, bytes, IOBase)


def take_fingerprint(loader: DataLoader[Any], rows: int | None = None) -> Fingerprint:
    """With `rows`, the fingerprint that the data had if all later rows were appended since."""
    data: Any = loader.dataset
    data = data.source if isinstance(data, PlainIterable) else data
    contents = _Contents(_length(data), rows)
    combination = combination_of(data)
    for number, part in enumerate(datasets_in(data), 1):
        contents.add("data" if combination is None else f"part {number}", part)
    with contextlib.suppress(Exception):
        contents.add_sampler(loader)
    # The number and the settings of ready-made batches change with the batch size.
    is_batched = loader.batch_sampler is not None
    size = contents.size if rows is None else rows
    return {
        "size": size if is_batched else None,
        "stated": contents.stated,
        "columns": contents.columns,
        "settings": contents.settings if is_batched else {},
        "combination": combination and repr(combination),
        "batching": [loader.batch_size, loader.num_workers],
    }


def has_only_grown(loader: DataLoader[Any], then: Fingerprint) -> bool:
    """Whether the data is what it was then, with more rows at its end."""
    if not 0 < (then["size"] or 0) < (_length(loader.dataset) or 0):
        return False
    return not then.get("sharded") and not difference(then, take_fingerprint(loader, then["size"]))


def difference(then: Fingerprint, now: Fingerprint) -> str | None:
    """How the data has changed, in words that follow "The training data", or `None`."""
    for key, default in (("combination", "one dataset"), ("limit", "unlimited")):
        if then.get(key) != now.get(key):
            old, new = (each.get(key) or default for each in (then, now))
            return f"was {old}, and is {new}"
    is_sharded = then.get("sharded") or now.get("sharded")
    if is_sharded and then.get("processes") != now.get("processes"):
        return None  # a process's share of the data says nothing about a share of another size
    if None not in (then["size"], now["size"]) and then["size"] != now["size"]:
        return f"had {then['size']:,} examples, and has {now['size']:,}"
    for name, old in then["stated"].items():
        if now["stated"].get(name, old) != old:
            return "has other examples, by the fingerprint that it states"
    for name, old in then["columns"].items():
        if not same_digest(old, now["columns"].get(name, old)):
            return "has other examples" + ("" if name == "data" else f" (in {name})")
    # A setting may be the batch size, or the number of workers or processes.
    is_laid_out_alike = all(then.get(key) == now.get(key) for key in ("batching", "processes"))
    for name, old in then["settings"].items() if is_laid_out_alike else ():
        if now["settings"].get(name, old) != old:
            return f"had {name} = {old}, and has {now['settings'][name]}"
    # The same columns may have been put into another kind of dataset.
    pairs = [(old, new) for old in then["columns"].values() for new in now["columns"].values()]
    if pairs and not any(same_digest(old, new) for old, new in pairs):
        return "has other examples"
    return None


class _Contents:
    """What a dataset holds, by the path of attributes that leads to it."""

    def __init__(self, size: int | None, rows: int | None) -> None:
        self.size, self._rows = size, rows
        self.stated: dict[str, str] = {}
        self.columns: dict[str, Digest] = {}
        self.settings: dict[str, str] = {}
        self._visited: set[int] = set()

    def add(self, name: str, data: Any) -> None:
        # Any object may turn up here. One that cannot be read is left out, and still trains.
        with contextlib.suppress(Exception):
            if isinstance(getattr(data, "fingerprint", None), str | int):
                self._add_stated(name, data)
            elif is_column(data):
                self._add_column(name, data)
            elif id(data) not in self._visited and name.count(".") < _MAX_DEPTH:
                self._visited.add(id(data))
                self._add_attributes(name, data)

    def _add_stated(self, name: str, data: Any) -> None:
        is_cut = self._rows and _length(data) == self.size and hasattr(data, "fingerprint_of_first")
        self.stated[name] = str(
            data.fingerprint_of_first(self._rows) if is_cut else data.fingerprint
        )

    def add_sampler(self, loader: DataLoader[Any]) -> None:
        """The indices or weights that it was given. What it makes of them is an order."""
        sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        sampler = sampler.sampler if isinstance(sampler, BatchSampler) else sampler
        given = {f"sampler.{k}": v for k, v in _arguments(sampler).items()} or {"sampler": sampler}
        for name, value in given.items():
            is_own = is_column(value) and value is not loader.dataset and len(value)
            if is_own and not isinstance(next(iter(value[:1])), list | tuple):
                self._add_column(name, value)

    def _add_column(self, name: str, column: Any) -> None:
        rows = self._rows if self._rows and len(column) == self.size else len(column)
        self.columns[name] = digest(column, rows)

    def _add_attributes(self, name: str, data: Any) -> None:
        size, attributes = _length(data), _attributes(data)
        fields = dict(_flatten(name, attributes, size))
        columns = {path: value for path, value in fields.items() if _holds_rows(value)}
        datasets = {path: value for path, value in fields.items() if _is_dataset(value)}
        # Shorter columns are something else than examples: names of classes, say, or statistics.
        longest = max((_length(v) or 0 for v in (columns | datasets).values()), default=0)
        enough = longest if size is None else min(size, longest)
        for path, column in columns.items():
            if len(column) >= enough:
                self._add_column(path, column)
        for path, dataset in datasets.items():
            self.add(path, dataset)
        for key, value in _arguments(data).items():
            # Beside stored examples, a seed is for augmentation, and may be new at each start.
            is_seed = key.endswith("seed") and (columns or datasets)
            if key in attributes and not is_seed and key != "device":
                self._add_setting(f"{name}.{key}", value)

    def _add_setting(self, name: str, value: Any) -> None:
        is_name = isinstance(value, str) and value.isidentifier() and not os.path.exists(value)
        is_grown_size = self._rows is not None and isinstance(value, int) and value == self.size
        if isinstance(value, str | PurePath) and os.path.isfile(value):
            self.columns[name] = digest([os.path.abspath(value)], 1)
        elif is_name or (isinstance(value, int | float) and not is_grown_size):
            self.settings[name] = repr(value)


def _attributes(data: Any) -> dict[str, Any]:
    """What an object holds, apart from the state that a checkpoint restores."""
    if inspect.isgenerator(data):
        is_fresh = inspect.getgeneratorstate(data) == inspect.GEN_CREATED
        return dict(inspect.getgeneratorlocals(data)) if is_fresh else {}
    if type(data) in (zip, type(iter([])), type(iter(()))):
        return {"source": data.__reduce__()[1]}  # what it goes through, as pickle is told
    of_class = {key: value for key, value in vars(type(data)).items() if not key.startswith("_")}
    attributes = _enclosed(data) | of_class | getattr(data, "__dict__", {})
    if isinstance(data, DataLoader):
        return {"dataset": data.dataset}
    has_state = isinstance(data, Dataset) and hasattr(type(data), "state_dict")
    if has_state and not is_instance(data, "datasets", "IterableDataset"):
        state = data.state_dict()
        saved = state if isinstance(state, dict) else {}
        return {key: value for key, value in attributes.items() if key.lstrip("_") not in saved}
    return attributes


def _enclosed(data: Any) -> dict[str, Any]:
    """The arrays and datasets that a class takes from the function in which it was defined."""
    found: dict[str, Any] = {}
    for name in ("__getitem__", "__iter__"):
        method = getattr(type(data), name, None)
        if inspect.isfunction(method) and method.__closure__:
            found |= inspect.getclosurevars(method).nonlocals
    return {k: v for k, v in found.items() if isinstance(v, Tensor | np.ndarray | Dataset)}


def _arguments(data: Any) -> dict[str, Any]:
    """The attributes that are named like the constructor's parameters.

    Where the default is `None`, the constructor may have made the value up, as for a seed.
    """
    constructor, held = type(data).__init__, getattr(data, "__dict__", {})
    if not inspect.isfunction(constructor) or not isinstance(data, Dataset | Sized):
        return {}
    parameters = inspect.signature(constructor).parameters.values()
    return {p.name: held[p.name] for p in parameters if p.name in held and p.default is not None}


def _flatten(name: str, fields: dict[Any, Any], size: int | None) -> Iterator[tuple[str, Any]]:
    """The fields, with small groups such as `(inputs, targets)` taken apart."""
    for key, value in fields.items():
        path = f"{name}.{key}"
        is_small = type(value) in (dict, list, tuple) and len(value) <= _MAX_FIELDS
        if type(value) is dict and len(value) == size and len(value) > _MAX_FIELDS:
            yield path, list(value.values())
        elif not is_small or path.count(".") > 2 * _MAX_DEPTH:
            yield path, value
        elif type(value) is dict:
            yield from _flatten(path, {k: v for k, v in value.items() if type(k) is str}, size)
        elif len(value) != size and all(is_column(v) or _is_dataset(v) for v in value):
            yield from _flatten(path, dict(enumerate(value)), size)
        else:
            yield path, value


def _holds_rows(value: Any) -> bool:
    """An empty list, or one of `None`, is a cache or a log that reading will fill."""
    if not is_column(value) or len(value) < 2:
        return False
    if isinstance(value, Tensor):
        return not value.requires_grad
    return not (type(value) is list and (value[0] is None or value[-1] is None))


def _is_dataset(value: Any) -> bool:
    """Whether it may hold examples. A model, a tokenizer or an open file does not."""
    if isinstance(value, Dataset):
        return not is_column(value)
    if is_column(value) or callable(value) or isinstance(value, _NO_DATASETS):
        return False
    return isinstance(value, Iterable) or hasattr(type(value), "__getitem__")


def _length(data: Any) -> int | None:
    """The number of examples. That of a stream may depend on the workers or the processes."""
    is_indexed = hasattr(type(data), "__getitem__") and not isinstance(data, IterableDataset)
    try:
        return len(data) if is_indexed else None
    except (TypeError, NotImplementedError):
        return None
