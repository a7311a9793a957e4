"""The steps by which a model gets its memory and its values, under any strategy."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import nn


class MakeRoom(Protocol):
    """The accumulator's method that sets the weight by which a window's losses are divided."""

    def __call__(self, weight: float, may_rescale: bool) -> None:
        """Set that weight for a batch of `weight`. With `may_rescale`, it may also be raised."""


class Placing(NamedTuple):
    """The trainer's functions that a strategy calls. It may keep `make_room`."""

    parallelize: Callable[[nn.Module, Any], object]
    init_weights: Callable[[nn.Module], object]
    make_room: MakeRoom
