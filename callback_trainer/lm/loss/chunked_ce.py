"""Cross-entropy through a language model's head, a few rows at a time.

All the logits of a batch are its largest tensor by far, and they never exist here.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

# Logits at a time. A GPU needs more to keep it busy.
_CPU_CHUNK, _GPU_CHUNK = 2**24, 2**28
_FEWEST_ROWS = 64


class Head(NamedTuple):
    """The end of a language model, which makes `width` logits of each hidden state."""

    layer: Any
    finish: Callable[[Tensor], Tensor] | None
    """What the model does to the layer's output, such as a soft cap."""
    width: int

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.layer.forward(hidden[None])
        return (logits if self.finish is None else self.finish(logits))[0]


def rows_per_chunk(hidden: Tensor, width: int) -> int:
    most = (_CPU_CHUNK if hidden.is_cpu else _GPU_CHUNK) // width
    return max(_FEWEST_ROWS, most - most % _FEWEST_ROWS)  # a round width multiplies much faster


def head_losses(
    head: Head, hidden: Tensor, targets: Tensor, summed: bool, temperature: float = 1.0
) -> Tensor:
    """The loss at each row of `hidden`, or their sum. The logits are divided by `temperature`."""
    size, kind = rows_per_chunk(hidden, head.width), hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
    # In float16 a gradient needs the loss scale, which is not known yet.
    if head.finish is None and _is_plain(head.layer) and dtype != torch.float16:
        hidden = hidden if temperature == 1 else hidden / temperature  # the head is linear
        apply: Any = _LinearLosses.apply
        weight = head.layer.weight
        return apply(hidden, weight, targets, size, dtype, summed, torch.is_grad_enabled())  # type: ignore[no-any-return]

    def losses(hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(head.logits(hidden).float() / temperature, targets, reduction="none")

    chunks = zip(hidden.split(size), targets.split(size), strict=True)
    each = torch.cat([checkpoint(losses, *chunk, use_reentrant=False) for chunk in chunks])
    return each.sum() if summed else each


def _is_plain(head: Any) -> bool:
    is_linear = type(head) is nn.Linear and "forward" not in vars(head)
    return is_linear and head.bias is None and type(head.weight) is nn.Parameter


class _LinearLosses(torch.autograd.Function):
    """Makes the gradients in the forward pass, while each chunk's logits are at hand.

    The weight's gradient must wait for the backward pass if the rows may count differently.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        size: int,
        dtype: torch.dtype,
        summed: bool,
        with_gradients: bool,
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, targets)
        ctx.settings, ctx.wanted = (size, dtype), ctx.needs_input_grad[:2]
        now = with_gradients and (summed or not weight.requires_grad)
        wanted = ctx.wanted if now else (False, False)
        losses, *gradients = _chunked(hidden, weight, targets, None, wanted, size, dtype)
        ctx.gradients = gradients if now else None
        return losses.sum() if summed else losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, outer: Tensor) -> Any:
        hidden, weight, targets = ctx.saved_tensors
        ready, ctx.gradients = ctx.gradients, None  # scaled in place, so they serve once
        factors = outer.expand(len(targets))[:, None]
        if ready is None:
            _, for_hidden, for_weight = _chunked(
                hidden, weight, targets, factors, ctx.wanted, *ctx.settings
            )
        else:
            for_hidden = None if ready[0] is None else ready[0].mul_(factors)
            for_weight = None if ready[1] is None else ready[1].mul_(outer)
        return for_hidden, for_weight, None, None, None, None, None


def _chunked(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    factors: Tensor | None,
    wanted: tuple[bool, bool],
    size: int,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The losses, and the `wanted` gradients of their sum, each loss times its factor."""
    exact = torch.promote_types(dtype, torch.float32)
    hidden, weight = hidden.to(dtype), weight.to(dtype)
    losses = hidden.new_empty(len(hidden), dtype=exact)
    for_hidden = torch.empty_like(hidden, dtype=exact) if wanted[0] else None
    for_weight = torch.empty_like(weight, dtype=exact) if wanted[1] else None
    with torch.autocast(hidden.device.type, enabled=False):
        for rows, logits in _logits(hidden, weight, size):
            logits, chosen = logits.to(exact), targets[None, rows]
            logits.sub_(logits.amax(0))
            right = logits.gather(0, chosen)
            total = logits.exp_().sum(0, keepdim=True)
            losses[rows] = (total.log() - right)[0]
            if not any(wanted):
                continue
            # The softmax less the one-hot target, times `total`: dividing the narrow matrices
            # by that saves a pass over this wide one.
            slopes = logits.scatter_add_(0, chosen, -total).to(dtype)
            scale = (1 if factors is None else factors[rows]) / total.T
            if for_hidden is not None:
                for_hidden[rows] = (weight.T @ slopes).T * scale
            if for_weight is not None:
                _add_product(for_weight, slopes, (hidden[rows] * scale).to(dtype), rows.start == 0)
    return losses, for_hidden, for_weight


def _logits(hidden: Tensor, weight: Tensor, size: int) -> Iterator[tuple[slice, Tensor]]:
    """Chunks with a column for each row, as that multiplies faster.

    They share one buffer: fresh memory of this size is slow to get.
    """
    buffer = hidden.new_empty(min(size, len(hidden)) * len(weight))
    for start in range(0, len(hidden), size):
        part = hidden[start : start + size]
        logits = buffer[: len(part) * len(weight)].view(len(weight), -1)
        yield slice(start, start + size), torch.mm(weight, part.T, out=logits)


def _add_product(total: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=0 if is_first else 1)
    elif is_first:
        total.copy_(left @ right)
    else:
        total.add_(left @ right)
