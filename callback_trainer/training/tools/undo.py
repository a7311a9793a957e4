"""Putting objects back as they were, in place, after a trial run has changed them.

A checkpoint would not do: it holds only what is in a `state_dict`, and finding the state that is
not is what a check is for. Nor would a deep copy, whose closures would still refer to the original.
"""

import collections
import dataclasses
import functools
import inspect
import io
import operator
import site
import sys
import sysconfig
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler

from ..._compat.autograd import hook_tables
from ...errors import TrainingError
from ...randomness import generator_state, is_generator, set_generator_state

Named = Iterable[tuple[str, Any]]
_PACKAGE = __name__.partition(".")[0]
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_PLAIN: Any = (bool, int, float, str, bytes, type(None), types.ModuleType, *weakref.ProxyTypes)
_HOLDERS = (Dataset, DataLoader, Sampler, types.SimpleNamespace)
_LONGEST_SEARCHED = 10_000
"""A longer list is taken for data: its order is kept, but its items are not searched."""


class UndoPoint:
    """The present state of all that `roots` lead to, to which `restore` goes back.

    That takes in containers, tensors, arrays and random generators, the attributes of objects, and
    the closures and globals of the user's functions. Another library's objects, such as files and
    clients, are left alone unless they are roots, hold data or have a `state_dict`.
    """

    def __init__(self, roots: Named) -> None:
        self._steps: list[Callable[[], object]] = []
        waiting = collections.deque(roots)
        self._roots = {id(root) for _, root in waiting}
        seen: dict[int, Any] = {}  # it keeps them alive, so that no id is used twice
        while waiting:
            name, value = waiting.popleft()
            if not isinstance(value, _PLAIN) and id(value) not in seen:
                seen[id(value)] = value
                waiting.extend(self._note(name, value))

    def restore(self) -> None:
        """It can be called again and again."""
        for step in self._steps:
            step()

    def _later(self, function: Callable[..., object], *arguments: Any) -> None:
        self._steps.append(functools.partial(function, *arguments))

    def _note(self, name: str, value: Any) -> Named:
        """Keep the value's own state, and return what it refers to."""
        if isinstance(value, Tensor):
            self._steps.append(_KeptTensor(value).restore)
            return [(f"{name}.grad", value.grad)] if value.is_leaf else []
        if isinstance(value, type):
            return self._note_class(value)
        if inspect.isfunction(value):
            return self._note_function(value)
        if inspect.ismethod(value):
            return [(name, value.__self__), (name, value.__func__)]
        if isinstance(value, functools.partial):
            return [(name, value.func), (name, value.args), (name, value.keywords)]
        if isinstance(value, property | staticmethod | classmethod):
            return [(name, value.fget if isinstance(value, property) else value.__func__)]
        self._note_numbers(value)
        found = [*self._note_items(name, value)]
        if id(value) in self._roots or _holds_state(value):
            found += self._note_attributes(name, value)
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            _refuse_iterator(name, value)
        return found

    def _note_numbers(self, value: Any) -> None:
        if isinstance(value, np.ndarray):
            if value.flags.writeable and not isinstance(value, np.memmap):
                self._later(np.copyto, value, value.copy())
        elif is_generator(value):
            self._later(set_generator_state, value, generator_state(value))

    def _note_items(self, name: str, value: Any) -> Named:
        if isinstance(value, dict):
            self._later(_refill_dict, value, list(value.items()))
            return [(f"{name}[{k!r}]" if type(k) is str else name, v) for k, v in value.items()]
        if not isinstance(value, list | set | collections.deque | tuple):
            return []
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return [(f"{name}.{key}", item) for key, item in zip(value._fields, value, strict=True)]
        if not isinstance(value, tuple):
            self._later(_refill, value, list(value))
        return [(name, item) for item in value] if len(value) <= _LONGEST_SEARCHED else []

    def _note_attributes(self, name: str, value: Any) -> Named:
        cls, attributes = type(value), getattr(value, "__dict__", {})
        self._later(_set_class, value, cls)  # torch's parametrizations change it
        if hasattr(value, "__dict__"):
            self._later(_set_attributes, value, list(attributes.items()))
        found = [(f"{name}.{key}", item) for key, item in attributes.items()]
        for base in (base for base in cls.__mro__ if "__slots__" in vars(base)):
            for key, slot in vars(base).items():
                if inspect.ismemberdescriptor(slot) and hasattr(value, key):
                    self._later(slot.__set__, value, slot.__get__(value))
                    found.append((f"{name}.{key}", slot.__get__(value)))
        return [*found, (cls.__name__, cls)]

    def _note_class(self, cls: type) -> Named:
        if not _is_users(cls):
            return []
        attributes = dict(vars(cls))
        self._later(_set_class_attributes, cls, attributes)
        members = [(f"{cls.__name__}.{key}", item) for key, item in attributes.items()]
        return [*members, *((base.__name__, base) for base in cls.__bases__)]

    def _note_function(self, function: types.FunctionType) -> Named:
        found = [(function.__name__, vars(function))]  # a decorator's has `__wrapped__`
        if not _is_users_module(function.__globals__):
            return found
        try:
            variables = inspect.getclosurevars(function)
        except ValueError:  # a variable that it uses has no value yet
            return found
        for cell in function.__closure__ or ():
            self._later(setattr, cell, "cell_contents", cell.cell_contents)
        self._later(function.__globals__.update, variables.globals)
        defaults = (function.__name__, function.__defaults__)
        return [*found, defaults, *variables.nonlocals.items(), *variables.globals.items()]


class _KeptTensor:
    """A tensor's values on the host, with what else training can change about it."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._memory = tensor, tensor.detach()
        is_fixed = tensor.is_meta or tensor.is_inference()
        self._values = None if is_fixed else self._memory.to("cpu", copy=True)
        self._requires_grad = tensor.requires_grad
        self._grad = tensor.grad if tensor.is_leaf else None
        self._hooks = {key for table in hook_tables(tensor) for key in table}

    def restore(self) -> None:
        tensor, memory, values = self._tensor, self._memory, self._values
        if values is None:
            return
        # An expanded or read-only tensor cannot be written to, and has not changed either.
        if values.layout != torch.strided or not torch.equal(memory.cpu(), values):
            memory.copy_(values)
        if tensor.is_leaf:
            tensor.data = memory
            tensor.requires_grad_(self._requires_grad).grad = self._grad
        for table in hook_tables(tensor):
            for key in table.keys() - self._hooks:
                del table[key]


def _holds_state(value: Any) -> bool:
    cls: Any = type(value)
    if _is_users(cls) or cls.__module__.partition(".")[0] == _PACKAGE:
        return True
    is_plain_holder = isinstance(value, _HOLDERS) or dataclasses.is_dataclass(cls)
    return is_plain_holder or hasattr(cls, "state_dict")


@functools.lru_cache(maxsize=1000)
def _is_users(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    return module is None or _is_users_module(vars(module))


def _is_users_module(names: Mapping[str, Any]) -> bool:
    """A script, a notebook, or a file that is not installed."""
    package = str(names.get("__name__")).partition(".")[0]
    if package == _PACKAGE or package in sys.stdlib_module_names:
        return False
    file = names.get("__file__") or getattr(sys.modules.get(package), "__file__", None)
    return not str(file).startswith(_LIBRARIES)


def _refuse_iterator(name: str, iterator: Any) -> None:
    has_ended = inspect.isgenerator(iterator) and iterator.gi_frame is None
    if has_ended or operator.length_hint(iterator, 1) == 0:
        return
    raise TrainingError(
        f"A trial run could use up {name}, an iterator that cannot be put back. Keep a list or a "
        "dataset in its place, or make the iterator in a pre-train callback."
    )


def _refill(container: Any, items: list[Any]) -> None:
    if not _are_same(container, items):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


def _refill_dict(container: Any, items: list[tuple[Any, Any]]) -> None:
    keys, values = [key for key, _ in items], [value for _, value in items]
    if not (_are_same(container, keys) and _are_same(container.values(), values)):
        container.clear()
        for key, value in items:
            container[key] = value


def _are_same(now: Any, before: list[Any]) -> bool:
    return len(now) == len(before) and all(a is b for a, b in zip(now, before, strict=True))


def _set_attributes(value: Any, items: list[tuple[str, Any]]) -> None:
    _refill_dict(vars(value), items)  # looked up now, since pydantic replaces the dict itself


def _set_class(value: Any, cls: type) -> None:
    if type(value) is not cls:
        object.__setattr__(value, "__class__", cls)


def _set_class_attributes(cls: type, attributes: Mapping[str, Any]) -> None:
    for key, value in attributes.items():
        if vars(cls).get(key) is not value:
            setattr(cls, key, value)
