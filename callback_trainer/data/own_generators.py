"""The random generators that data holds for itself, such as a dataset's `self.rng`."""

import collections
import contextlib
import functools
import inspect
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader, Dataset

from ..core.mixin import CallbackMixin
from ..randomness import Generator, generator_state, is_own_generator, set_generator_state
from .combinations import combination_of

Generators = dict[str, Generator]
"""By the path of attributes that leads to each."""

_MAX_ITEMS = 32  # a longer list or dict is taken for rows, unless it is a list of datasets
_MAX_DEPTH = 12


def generators_in(data: Any) -> Generators:
    """Those among its attributes, among their attributes, and so on."""
    found: Generators = {}
    seen: dict[int, Any] = {}  # it keeps them alive, so that no id is used twice
    waiting = collections.deque([("", data, 0)])
    while waiting:
        path, value, depth = waiting.popleft()
        if id(value) in seen or depth > _MAX_DEPTH:
            continue
        seen[id(value)] = value
        # Any object may turn up here. One that cannot be read is left out, and still trains.
        with contextlib.suppress(Exception):
            if is_own_generator(value):
                found[f"{path}: {type(value).__name__}"] = value
            else:
                waiting.extend((f"{path}.{k}", v, depth + 1) for k, v in _members(value).items())
    return found


def _members(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, list | tuple):
        is_searched = len(value) <= _MAX_ITEMS or isinstance(value[0], Dataset)
        return dict(enumerate(value)) if is_searched else {}
    if isinstance(value, dict):
        return value if len(value) <= _MAX_ITEMS else {}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if inspect.ismethod(value):
        return {"self": value.__self__}
    if isinstance(value, CallbackMixin):  # a trainer leads to the model, the callbacks and all else
        return {name: item for name, item in vars(value).items() if isinstance(item, Generator)}
    return {} if inspect.ismodule(value) or inspect.isclass(value) else vars(value)


def generators_for_batches(dataset: Any, collate_fn: Any) -> Generators:
    """Those that making a batch by index may draw from. A sampler's belong to the order."""
    combination = combination_of(dataset)
    parts = [
        [part.dataset, part.collate_fn] if isinstance(part, DataLoader) else part
        for part in (combination.parts if combination else ())
    ]
    return generators_in({"dataset": parts or dataset, "collate_fn": collate_fn})


def states_of(generators: Generators) -> dict[str, Any]:
    return {path: generator_state(generator) for path, generator in generators.items()}


def set_states(generators: Generators, states: Mapping[str, Any]) -> None:
    for path in generators.keys() & states.keys():
        set_generator_state(generators[path], states[path])
