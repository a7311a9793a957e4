"""What the trainer needs from a way of sharing the model between processes."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..config.schema import TrainerConfig
from .ranks import Ranks
from .replicated import Replicated


class Strategy(Protocol):
    def place(self, model: nn.Module, optimizer: Any, make_room: Callable[[float], None]) -> None:
        """Make the model the same on all ranks, and put it on the device."""

    def join_backward(self, weight: float) -> Tensor | None:
        """Called before each backward pass. Returns a zero to add to the loss, if one is needed."""

    def gradient_layout(self, parameters: Sequence[Tensor]) -> list[int]:
        """Which gradients this rank has, as far as the ranks must agree on that."""

    def combine(self, parameters: Sequence[Tensor], factor: float, same_layout: bool) -> None:
        """Make each gradient the sum over ranks of `factor` times their own."""


def choose_strategy(config: TrainerConfig, ranks: Ranks, device: torch.device) -> Strategy:
    if config.strategy == "fsdp" and ranks.size > 1:
        from .sharded import Sharded

        return Sharded(ranks, device)
    return Replicated(ranks, device)
