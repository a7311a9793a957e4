"""What the trainer needs from a way of sharing the model between processes."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ...config.errors import ConfigError
from ...config.schema import TrainerConfig
from ..comm import Ranks
from ..placement import Placing
from .ddp import Replicated
from .mesh import Layout


class Strategy(Protocol):
    """The methods are in the order in which a run calls them."""

    is_sharded: bool
    """No process holds the whole model, so none should load it, and none can run it alone."""
    may_rescale: bool
    """Whether a heavier batch may raise the window's reference weight once that is set."""

    def place(self, model: nn.Module, optimizer: Any, hooks: Placing) -> None:
        """Make the model the same on all ranks, and put it on the device."""

    def check_batches(self, count: int | None) -> None:
        """Refuse an epoch of so many batches, over all ranks, if the model cannot train on it."""

    def share_skip(self, skips: bool) -> bool:
        """At the start of a batch: whether any rank that works on this batch skips it."""

    def offer(self, weight: float, batches: int, passes: int) -> None:
        """Each of this rank's next batches takes so many forward passes, and one backward pass."""

    def before_backward(self, loss: Tensor, weight: float) -> Tensor | None:
        """The loss to go back from, or `None` if this batch is to add nothing."""

    def plan_overlap(self, loss: Tensor, parameters: Sequence[Tensor]) -> int:
        """For a window's last loss. If all ranks get one positive number, they can overlap."""

    def layouts(self, parameters: Sequence[Tensor]) -> tuple[int, int]:
        """Numbers for this rank's gradients and buffers, to compare at the end of a window."""

    def begin_overlap(self) -> None:
        """The planned backward pass, which comes next, leaves the mean of the ranks' gradients."""

    def combine(self, parameters: Sequence[Tensor], factor: float, alike: Sequence[bool]) -> None:
        """Make each gradient the sum over data ranks of `factor` times their own.

        `alike` says for each of the `layouts` whether all ranks had the same.
        """

    def end_window(self) -> None:
        """After each window, also one that an error has cut short."""


def choose_strategy(
    config: TrainerConfig, ranks: Ranks, device: torch.device, half: torch.dtype | None
) -> Strategy:
    """`half` is the dtype of mixed precision."""
    shard_size = config.shard_size
    if config.strategy == "fsdp":
        layout = Layout.of(ranks.data_size, shard_size, ranks.tensor_size)
    elif shard_size is None:
        layout = Layout(ranks.data_size, 1, ranks.tensor_size)
    else:
        raise ConfigError("shard_size is for `strategy: fsdp`. Set that too, or neither.")
    if layout.shard == layout.tensor == 1:
        return Replicated(ranks, device)
    from .fsdp import Sharded

    return Sharded(ranks, device, layout, half)
