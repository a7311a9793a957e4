"""What the trainer needs from a way of sharing the model between processes."""

import abc
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..comm import Ranks
from ..join.sync_batch_norm import refuse_unequal_batches
from ..placement import Placing
from ..placement.equal_start import refuse_different_models, start_equal


class Strategy(abc.ABC):
    """A way of sharing the model. The defaults suit ranks that can each run a pass alone.

    The methods are in the order in which a run calls them. A window is the micro-batches of one
    update.
    """

    is_sharded = False
    """No process holds the whole model, so none should load it, and none can run it alone."""
    may_rescale = True
    """Whether a heavy batch may raise the weight by which the window's losses are divided."""
    _model: nn.Module
    """Set by `place`."""

    def __init__(self, ranks: Ranks, device: torch.device) -> None:
        self._ranks, self._device = ranks, device

    @abc.abstractmethod
    def place(self, model: nn.Module, optimizer: Any, hooks: Placing) -> None:
        """Make the model the same on all ranks, and put it on the device."""

    def place_frozen(self, model: nn.Module) -> None:
        """The same, after `place`, for a further model that runs only without gradients."""
        refuse_different_models(model, self._ranks)
        start_equal(model.to(self._device), self._ranks, self._device)

    def check_batches(self, count: int | None) -> None:
        """Refuse an epoch of so many batches, over all ranks, if the model cannot train on it."""
        refuse_unequal_batches(self._model, count, self._ranks)

    def share_skip(self, skips: bool) -> bool:
        """At the start of a batch: whether any rank that works on this batch skips it."""
        return skips

    def offer(self, weight: float, batches: int, passes: int) -> None:  # noqa: B027
        """Announce that each of the next batches takes so many forward passes, and one backward."""

    @abc.abstractmethod
    def before_backward(self, loss: Tensor, weight: float) -> Tensor | None:
        """The loss to differentiate, or `None` if this batch is to add nothing."""

    def plan_overlap(self, loss: Tensor, parameters: Sequence[Tensor]) -> int:
        """For a window's last loss. If all ranks get one positive number, they can overlap."""
        return 0

    def begin_overlap(self) -> None:  # noqa: B027
        """Make the planned backward pass, which comes next, average the ranks' gradients."""

    @abc.abstractmethod
    def layouts(self, parameters: Sequence[Tensor]) -> tuple[int, int]:
        """Checksums of which gradients and buffers this rank has, for the ranks to compare."""

    @abc.abstractmethod
    def combine(self, parameters: Sequence[Tensor], factor: float, alike: Sequence[bool]) -> None:
        """Make each gradient the sum over data ranks of `factor` times their own.

        `alike` says for each of the `layouts` whether all ranks had the same.
        """

    def end_window(self) -> None:  # noqa: B027
        """After each window, also one that an error has cut short."""
