"""`strategy: ddp`: every process has the whole model, and gradients are summed once per update.

Where all ranks end a window alike, torch's `DistributedDataParallel` does that during the last
backward pass. Otherwise it happens when the window closes, so ranks are free until then.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..comm import Ranks, checksum
from ..dtensor import scale_gradients
from ..groups import host_group, trains_over_gloo
from ..join.sync_batch_norm import SyncBatchNormGuard, has_sync_batch_norm
from ..placement import Placing
from ..placement.buckets import buckets, split
from ..placement.buffers import SharedBuffers
from ..placement.equal_start import refuse_different_models, start_equal
from ..placement.meta_init import allocate, refuse_unfilled
from ..placement.optimizer_state import optimizer_following
from .base import Strategy
from .ddp_overlap import Overlap

_NO_GRADIENT, _DENSE, _SPARSE = range(3)


class DDPStrategy(Strategy):
    """A whole model on each process. It also serves a single one, which sends nothing."""

    def __init__(self, ranks: Ranks, device: torch.device) -> None:
        super().__init__(ranks, device)
        self._flat: dict[int, Tensor] = {}
        has_own_group = ranks.size > 1 and trains_over_gloo(device.type)
        self._group = host_group("gradients") if has_own_group else None
        self._overlap = Overlap(self._group)
        self._is_overlapped = False
        self._guard: SyncBatchNormGuard | None = None

    def place(self, model: nn.Module, optimizer: Any, hooks: Placing) -> None:
        ranks, self._model = self._ranks, model
        refuse_different_models(model, ranks)
        with optimizer_following(model, optimizer):
            empty = allocate(model, {}, self._device)
            model.to(self._device)
        if empty:
            hooks.init_weights(model)
            ranks.on_each("weights from the meta device", lambda: refuse_unfilled(model, empty))
        if ranks.size > 1:
            start_equal(model, ranks, self._device)  # on the device, where sending is fastest
            self._buffers = SharedBuffers(model, ranks, self._device)
            if has_sync_batch_norm(model):
                self._guard = SyncBatchNormGuard(model, ranks)

    def before_backward(self, loss: Tensor, weight: float) -> Tensor | None:
        if self._guard is not None:
            self._guard.before_backward(weight)
        return loss if weight else None

    def plan_overlap(self, loss: Tensor, parameters: Sequence[Tensor]) -> int:
        return self._overlap.plan(loss, parameters)

    def begin_overlap(self) -> None:
        self._is_overlapped = True
        self._overlap.arm()

    def layouts(self, parameters: Sequence[Tensor]) -> tuple[int, int]:
        return checksum(_kinds_of_gradients(parameters)), self._buffers.layout()

    def combine(self, parameters: Sequence[Tensor], factor: float, alike: Sequence[bool]) -> None:
        if self._ranks.size == 1:
            return scale_gradients(parameters, factor)
        same_gradients, same_buffers = alike
        if self._is_overlapped:
            self._overlap.finish()
        else:
            self._sum_gradients(parameters, factor, same_gradients)
        self._buffers.share(same_buffers)
        self.end_window()  # recompute_gradients() may run the window's passes again

    def end_window(self) -> None:
        self._is_overlapped = False
        if self._guard is not None:
            self._guard.after_window()

    def _sum_gradients(self, parameters: Sequence[Tensor], factor: float, alike: bool) -> None:
        kinds = _kinds_of_gradients(parameters)
        if not alike:
            kinds = self._ranks.merge("gradient layout", kinds, lambda each: list(map(max, *each)))
        sent = []
        wanted = [p for p, kind in zip(parameters, kinds, strict=True) if kind]
        for number, bucket in enumerate(buckets(wanted)):
            flat = self._flat_buffer(number, bucket)
            parts = split(flat, bucket)
            for parameter, part in zip(bucket, parts, strict=True):
                if parameter.grad is None:
                    part.zero_()
                else:
                    torch.mul(parameter.grad.detach().to_dense(), factor, out=part)
            sent.append((bucket, parts, dist.all_reduce(flat, group=self._group, async_op=True)))
        for bucket, parts, work in sent:
            work.wait()
            for p, part in zip(bucket, parts, strict=True):
                p.grad = part if p.is_contiguous() else torch.empty_like(p).copy_(part)
        for parameter, kind in zip(parameters, kinds, strict=True):
            if kind == _SPARSE and parameter.grad is not None:
                parameter.grad = parameter.grad.to_sparse(1)
        if self._overlap.holds_buckets:  # most updates overlap, so keep no second set of buckets
            self._flat.clear()

    def _flat_buffer(self, number: int, bucket: Sequence[Tensor]) -> Tensor:
        """Kept between updates, since fresh memory costs more than the copy into it."""
        size, flat = sum(p.numel() for p in bucket), self._flat.get(number)
        if flat is None or (len(flat), flat.dtype) != (size, bucket[0].dtype):
            flat = self._flat[number] = bucket[0].detach().new_empty(size)
        return flat


def _kinds_of_gradients(parameters: Sequence[Tensor]) -> list[int]:
    return [
        _NO_GRADIENT if p.grad is None else _SPARSE if p.grad.is_sparse else _DENSE
        for p in parameters
    ]
