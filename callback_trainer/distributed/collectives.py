"""Joining a tensor of every process, with gradients that flow back to where it came from."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .comm import Ranks

_WHILE_EVALUATING = "all_gather or the end of an evaluation"


def all_gather(tensor: Tensor, ranks: Ranks, gradient_unit: Callable[[], float]) -> Tensor:
    """`gradient_unit` gives the weight that a gradient of 1 stands for on this rank."""
    rows = [int(count) for count in _from_each_rank(ranks, "all_gather", len(tensor))]
    return _AllGather.apply(tensor, rows, ranks, gradient_unit)  # type: ignore[no-any-return, no-untyped-call]


def all_gather_in_evaluation(tensor: Tensor, ranks: Ranks) -> Tensor:
    """Without gradients. Ranks that have no batch left answer from `finish_gathering`."""
    parts = ranks.gather(_WHILE_EVALUATING, tensor.detach().to("cpu", copy=True))
    return torch.cat([part for part in parts[:: ranks.ranks_per_batch] if part is not None]).to(
        tensor.device
    )


def finish_gathering(ranks: Ranks) -> None:
    while any(part is not None for part in ranks.gather(_WHILE_EVALUATING, None)):
        pass


def _from_each_rank(ranks: Ranks, place: str, value: float) -> list[float]:
    advice = (
        "all_gather() needs every process in every step, and one has no batch or has skipped it. "
        "Set `drop_last: true`, and skip batches on all processes or on none."
    )
    (values,) = ranks.tally(place, value, advice=advice)
    return [value] * ranks.size if values.is_unanimous else ranks.gather(place, value)


class _AllGather(torch.autograd.Function):
    """An all-gather of tensors with unequal numbers of rows, and its gradient."""

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, rows: list[int], ranks: Ranks, gradient_unit: Callable[[], float]
    ) -> Tensor:
        ctx.rows, ctx.ranks, ctx.gradient_unit = rows, ranks, gradient_unit
        padded = tensor.new_zeros(max(rows), *tensor.shape[1:])
        padded[: len(tensor)] = tensor
        parts = [torch.empty_like(padded) for _ in rows]
        dist.all_gather(parts, padded)
        trimmed = [part[:count] for part, count in zip(parts, rows, strict=True)]
        return torch.cat(trimmed[:: ranks.ranks_per_batch])  # each batch once

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        # Each rank scales its loss in its own way, so gradients are added in a common unit.
        units = _from_each_rank(ctx.ranks, "the backward pass of all_gather", ctx.gradient_unit())
        share = units[ctx.ranks.rank] / max(units)
        total = (grads[0] * share).contiguous()
        dist.all_reduce(total)
        copies = ctx.ranks.ranks_per_batch
        own = total.split(ctx.rows[::copies])[ctx.ranks.data_rank]
        return own / (share * copies), None, None, None
