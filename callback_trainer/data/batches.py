"""Batches of any nesting: stacking them, and moving them to the device."""

import copy
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from .._compat.torch_optim import version_of
from ..tensors import map_tensors

IGNORED_LABEL = -100
"""The label of a token that does not count in the loss."""
MAPPINGS = (dict, Mapping)  # the first is the quicker test


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Only a copy from pinned memory leaves the host free to go on."""
    if device.type != "cuda" or tensor.layout is not torch.strided:
        return tensor.to(device)
    pinned: Tensor = pinnable(tensor).pin_memory()
    return pinned.to(device, non_blocking=True)


def pinnable(item: Any) -> Any:
    """torch cannot pin what `expand()` has made."""
    is_expanded = isinstance(item, Tensor) and item.layout is torch.strided and 0 in item.stride()
    return item.contiguous() if is_expanded else item


class Mover:
    """Moves batches to the device, and remembers the host's copy of the latest."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stays = device, device.type == "cpu"
        self._originals: dict[int, tuple[Tensor, int, Tensor]] = {}

    def move(self, batch: Any, pin: bool = False) -> Any:
        if self._stays:
            return batch
        self._originals = {}
        move = functools.partial(self._move, pin=pin)
        moved = map_tensors(move, batch)
        if moved is batch and not hasattr(batch, "to") and getattr(batch, "__dict__", None):
            moved = copy.copy(batch)  # a class of the user's
            vars(moved).update(map_tensors(move, vars(batch)))
        return moved

    def _move(self, item: Any, pin: bool) -> Any:
        if not isinstance(item, Tensor) or not item.is_cpu:
            moved = item.to(self._device)
            return item if moved is None else moved
        lacks_dtype = self._device.type == "mps" and item.dtype is torch.float64
        source = item.float() if lacks_dtype else item
        moved = to_device(source, self._device) if pin else source.to(self._device)
        if not moved.is_inference():  # those keep no count of their changes
            self._originals[id(moved)] = moved, version_of(moved), item
        return moved

    def on_host(self, tensor: Tensor) -> Tensor:
        if tensor.is_cpu:
            return tensor
        _, version, original = self._originals.get(id(tensor), (None, None, tensor))
        return original if version is not None and version == version_of(tensor) else tensor.cpu()


def are_plain_tensors(items: Iterable[Any]) -> bool:
    for item in items:  # noqa: SIM110, as a generator costs twice as much on every step
        if type(item) is not Tensor:
            return False
    return True


def quick_collate(samples: Any) -> Any:
    """`default_collate`, with a short way for the usual flat dict or tuple of tensors."""
    first = samples[0] if type(samples) is list else None
    if type(first) is dict and are_plain_tensors(first.values()):
        return {key: torch.stack([sample[key] for sample in samples]) for key in first}
    if type(first) is tuple and are_plain_tensors(first):
        return [torch.stack(column) for column in zip(*samples, strict=True)]
    return default_collate(samples)
