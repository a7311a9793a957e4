"""Sending many small tensors as a few flat ones."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..comm import Ranks

_BUCKET_BYTES = 32 << 20


def buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Groups that can travel as one flat tensor."""
    groups: dict[Any, tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        kind = tensor.dtype, tensor.device
        bucket, size = groups.pop(kind, ([], 0))
        bucket.append(tensor)
        size += tensor.numel() * tensor.element_size()
        if size >= _BUCKET_BYTES:
            yield bucket
        else:
            groups[kind] = bucket, size
    yield from (bucket for bucket, _ in groups.values())


def split(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.split([tensor.numel() for tensor in like])
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]


@torch.no_grad()
def follow_main(tensors: Sequence[Tensor], ranks: Ranks) -> None:
    """Give dense tensors the values that they have on the main process."""
    for bucket in buckets(tensors):
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        dist.broadcast(flat, 0, group=ranks.group if flat.is_cpu else None)
        if not ranks.is_main:
            for tensor, part in zip(bucket, split(flat, bucket), strict=True):
                tensor.copy_(part)
