"""An accumulation window: the micro-batches of one update, and the arithmetic that joins them.

Each loss is scaled by its batch's weight over a reference, which keeps fp16 in range. When the
window closes its total weight is known, and one multiplication turns the sum into the mean.
"""

import math
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..distributed.ranks import Ranks
from ..distributed.replicated import Replicated, scale_gradients
from ..optimization.precision import Precision


class Closed(NamedTuple):
    """What all ranks together put into a window."""

    batches: int  # taken from the data
    steps: int
    samples: int
    weight: float
    may_be_skipped: bool
    may_ask: bool  # some rank has a request for the loop, or code yet to run that could make one


class Window:
    def __init__(self, size: int, strategy: Replicated, precision: Precision, ranks: Ranks) -> None:
        self.size, self._strategy, self._precision, self._ranks = size, strategy, precision, ranks
        self.parameters: Callable[[], Iterable[nn.Parameter]] = list
        self.depth = 0
        """How many `step` calls are under way: an override may split its batch."""
        self.closing = False
        """The current micro-batch is the window's last."""
        self.has_last_batch = False
        """The data has ended, so this window closes early."""
        self.backward_reached = self.update_reached = False
        self.batch_weight = 0.0
        self.batch_counted = False
        self.scaling_hook: Any = None
        """Scales the loss for an override of `backward` that does not call `scaled`."""
        self.reset()

    def reset(self) -> None:
        self.batches = self.steps = self.samples = 0
        self.weight = self.reference = 0.0
        self.losses: list[tuple[Tensor | float, float]] = []

    def make_room(self, weight: float) -> None:
        """Keep weight over reference at most 1, even if the window began with a light batch."""
        if weight > self.reference:
            if self.reference:
                scale_gradients(self.parameters(), self.reference / (weight * self.size))
            self.reference = weight * self.size

    def count_batch(self) -> None:
        if not self.batch_counted:
            self.batch_counted = True
            self.weight += self.batch_weight

    def scaled(self, loss: Tensor) -> Tensor:
        if self.scaling_hook is not None:
            self.scaling_hook.remove()
        return self.scale(loss)

    def scale(self, loss: Tensor) -> Tensor:
        factor = self.batch_weight / self.reference
        loss = loss if factor == 1 else loss * factor
        return self._precision.scaler.scale(loss) if self._precision.scaler else loss

    def close(self, parameters: list[nn.Parameter], may_skip: bool, may_ask: bool) -> Closed:
        """Agree on the window's totals, and make the gradients its weighted mean."""
        closed = Closed(self.batches, self.steps, self.samples, self.weight, may_skip, may_ask)
        same_layout = True
        if self._ranks.size > 1:
            layout = zlib.crc32(bytes(self._strategy.gradient_layout(parameters)))
            *columns, layouts = self._ranks.exchange("the end of a window", *closed, layout)
            batches, steps, samples, weight, skip, ask = map(sum, columns)
            closed = Closed(int(batches), int(steps), int(samples), weight, bool(skip), bool(ask))
            same_layout = len(set(layouts)) == 1
        if closed.weight:
            self._strategy.combine(parameters, self.reference / closed.weight, same_layout)
        return closed


def clip(parameters: list[nn.Parameter], max_norm: float) -> Tensor:
    """Returns the norm before clipping."""
    norm = torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
    if max_norm < math.inf:
        torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
    return norm.full_tensor() if hasattr(norm, "full_tensor") else norm
