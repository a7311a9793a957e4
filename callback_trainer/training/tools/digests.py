"""Digests of all the state that can be seen in a trainer, to compare two runs by."""

import collections
import contextlib
import hashlib
import inspect
import pickle
import random
from collections.abc import Iterator, Mapping
from typing import Any

import torch

_OWN = {
    "config",
    "model",
    "optimizer",
    "scheduler",
    "accelerator",
    "state",
    "control",
    "train_dataloader",
    "eval_dataloader",
    "_loop_parts",
    "_loop_session",
    "_callback_plan",
}


def digests(trainer: Any) -> dict[str, str]:
    """By name: the weights, and each attribute of the trainer and of its callbacks."""
    found = {"weights": _digest(trainer.unwrapped_model.state_dict())}
    for label, attributes in _holders(trainer):
        if any(name.startswith(f"{label}.") for name in found):
            label += "'"
        found |= {f"{label}.{name}": _digest(value) for name, value in attributes.items()}
    return found


def _holders(trainer: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    yield type(trainer).__name__, {k: v for k, v in vars(trainer).items() if k not in _OWN}
    for registration in trainer._callback_plan.registrations:
        holder = registration.given
        if holder is None:
            holder = getattr(registration.entry[1], "__self__", registration.entry[1])
        if inspect.isfunction(holder):
            reachable = inspect.getclosurevars(holder)
            yield holder.__name__, {**reachable.globals, **reachable.nonlocals}
        elif holder is not trainer and not _is_built_in(holder):
            yield type(holder).__name__, getattr(holder, "__dict__", {})


def _is_built_in(callback: Any) -> bool:
    """What these keep outside their saved state, such as an open file, bears on no result."""
    return type(callback).__module__.startswith("callback_trainer.")


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(_plain(value, depth=5)).encode(errors="replace")).hexdigest()


def _plain(value: Any, depth: int) -> Any:
    """The value's contents, with nothing that differs between processes by nature."""
    if isinstance(value, torch.Generator):
        value = value.get_state()
    if isinstance(value, torch.Tensor):
        flat = value.detach().to_dense().cpu().contiguous().reshape(-1)
        return hashlib.sha256(flat.view(torch.uint8).numpy().data).hexdigest()
    if isinstance(value, bool | int | float | str | bytes | None):
        return value
    if isinstance(value, random.Random) or type(value).__module__.startswith("numpy"):
        with contextlib.suppress(Exception):
            return hashlib.sha256(pickle.dumps(value)).hexdigest()
    if (
        not depth
        or inspect.ismodule(value)
        or inspect.isclass(value)
        or hasattr(value, "_loop_parts")
    ):
        return None
    if isinstance(value, Mapping):
        return [(str(key), _plain(item, depth - 1)) for key, item in value.items()]
    if isinstance(value, list | tuple | collections.deque | set):
        items = [repr(_plain(item, depth - 1)) for item in value]
        return sorted(items) if isinstance(value, set) else items
    return _plain(getattr(value, "__dict__", None), depth - 1)
