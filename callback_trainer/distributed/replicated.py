"""`strategy: ddp`: every process has the whole model, and gradients are summed once per update.

The model is not wrapped in `DistributedDataParallel`. That class needs every rank to call
`forward` and `backward` in step, hides the model's own methods, and misses parameters that
are unfrozen later. Here ranks meet only when a window closes, so callbacks are free in between.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..config.errors import ConfigError
from .ranks import Ranks

_BUCKET_BYTES = 32 << 20


class Replicated:
    """Also serves a single process, for which there is nothing to send."""

    def __init__(self, ranks: Ranks, device: torch.device) -> None:
        self.ranks, self.device = ranks, device
        self._flat: dict[int, Tensor] = {}
        self._buffer_owners: list[tuple[nn.Module, str]] = []

    def place(self, model: nn.Module, optimizer: Any, make_room: Callable[[float], None]) -> None:
        self.start_equal(model)
        model.to(self.device)
        if self.ranks.size > 1:
            if any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
                raise ConfigError(
                    "SyncBatchNorm would hang when a process skips a batch or has none left. Use "
                    "BatchNorm, whose statistics follow the main process, or GroupNorm."
                )
            self._find_buffers(model)

    def _find_buffers(self, model: nn.Module) -> None:
        self._buffer_owners = [
            (module, name)
            for module in model.modules()
            for name, _ in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        ]

    def start_equal(self, model: nn.Module) -> None:
        if self.ranks.size == 1:
            return
        tensors = [*model.parameters(), *model.buffers()]
        layout = zlib.crc32(repr([(t.shape, t.dtype) for t in tensors]).encode())
        if len(set(*self.ranks.exchange("model", layout))) > 1:
            raise ConfigError("The processes built different models. Build the same one on each.")
        self._broadcast(tensors)

    @torch.no_grad()
    def _broadcast(self, tensors: Sequence[Tensor]) -> None:
        for bucket in _buckets(tensors):
            flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
            dist.broadcast(flat, 0, group=self.ranks.group if flat.is_cpu else None)
            for tensor, part in zip(bucket, _split(flat, bucket), strict=True):
                tensor.copy_(part)

    def join_backward(self, weight: float) -> Tensor | None:
        """Called before each backward pass. Returns a zero to add to the loss, if one is needed."""
        return None

    def gradient_layout(self, parameters: Sequence[Tensor]) -> list[int]:
        """For each parameter: 0 without a gradient, 1 with a dense one, 2 with a sparse one."""
        return [0 if p.grad is None else 1 + p.grad.is_sparse for p in parameters]

    def combine(self, parameters: Sequence[Tensor], factor: float, same_layout: bool) -> None:
        """Make each gradient the sum over ranks of `factor` times their own."""
        if self.ranks.size == 1:
            return scale_gradients(parameters, factor)
        layout = self.gradient_layout(parameters)
        if not same_layout:
            layout = list(map(max, *self.ranks.gather("gradient layout", layout)))
        sent = []
        wanted = [p for p, kind in zip(parameters, layout, strict=True) if kind]
        for number, bucket in enumerate(_buckets(wanted)):
            flat = self._flat_buffer(number, bucket)
            parts = _split(flat, bucket)
            for parameter, part in zip(bucket, parts, strict=True):
                if parameter.grad is None:
                    part.zero_()
                else:
                    torch.mul(parameter.grad.detach().to_dense(), factor, out=part)
            sent.append((bucket, parts, dist.all_reduce(flat, async_op=True)))
        for bucket, parts, work in sent:
            work.wait()
            for p, part in zip(bucket, parts, strict=True):
                p.grad = part if p.is_contiguous() else torch.empty_like(p).copy_(part)
        for parameter, kind in zip(parameters, layout, strict=True):
            if kind == 2 and parameter.grad is not None:
                parameter.grad = parameter.grad.to_sparse(1)
        self.share_buffers()

    def _flat_buffer(self, number: int, bucket: Sequence[Tensor]) -> Tensor:
        """Kept between updates, since fresh memory costs more than the copy into it."""
        size, flat = sum(p.numel() for p in bucket), self._flat.get(number)
        if flat is None or (len(flat), flat.dtype) != (size, bucket[0].dtype):
            flat = self._flat[number] = bucket[0].detach().new_empty(size)
        return flat

    def share_buffers(self) -> None:
        """Running statistics follow the main process, so that all ranks evaluate one model."""
        self._broadcast([getattr(module, name) for module, name in self._buffer_owners])


def scale_gradients(parameters: Iterable[Tensor], factor: float) -> None:
    if factor != 1 and (grads := [p.grad for p in parameters if p.grad is not None]):
        torch._foreach_mul_(grads, factor)


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Groups that can travel as one flat tensor."""
    groups: dict[Any, tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        kind = tensor.dtype, tensor.device
        bucket, size = groups.pop(kind, ([], 0))
        bucket.append(tensor)
        if size + tensor.nbytes >= _BUCKET_BYTES:
            yield bucket
        else:
            groups[kind] = bucket, size + tensor.nbytes
    yield from (bucket for bucket, _ in groups.values())


def _split(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.split([tensor.numel() for tensor in like])
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]
